"""Finds the local modules that a file may import, without running it."""

import ast
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from flash.snapshot.files import is_local
from flash.snapshot.store import Snapshot


def keep_with_imports(snapshot: Snapshot, file: Path, search: Iterable[Path] = ()) -> None:
    """Imports are looked for beside `file`, in `search`, and in what the code adds to sys.path."""
    folders, trees = dict.fromkeys([file.parent, *search]), {}
    pending = {file}
    # A folder that one module adds serves the others too, so all are gone through again.
    while pending:
        for path in sorted(pending):
            trees[path] = tree = _parsed(snapshot.keep_code(path))
            folders |= dict.fromkeys(_added_folders(tree, path, snapshot.working_folder))
        found = (
            module
            for path, tree in trees.items()
            for level, name in _imports(tree)
            for folder in (path.parents[level - 1 : level] if level else folders)
            for module in _files_of(folder, name)
        )
        pending = {
            module
            for module in set(found) - trees.keys()
            if is_local(module) and (os.path.isfile(module) or snapshot.holds(module))  # noqa: PTH113
        }


def _parsed(file: Path) -> list[ast.AST]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError, RecursionError):
        return []  # Importing it gives the error.
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom | ast.Call)]


def _imports(nodes: list[ast.AST]) -> Iterator[tuple[int, str]]:
    """Each with its number of leading dots. What follows `from x import` may be a module too."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{one.name}") for one in node.names)
        elif isinstance(node, ast.Call) and _callee(node) in ("import_module", "__import__"):
            for name in _texts(node.args[:1]):
                yield len(name) - len(name.lstrip(".")), name


def _files_of(folder: Path, name: str) -> Iterator[Path]:
    """The module, and the packages around it."""
    for part in filter(str.isidentifier, name.split(".")):
        folder /= part
        yield from (folder / "__init__.py", folder.with_suffix(".py"))


def _added_folders(nodes: list[ast.AST], file: Path, working_folder: Path) -> Iterator[Path]:
    """A guess from the words in `sys.path.insert(0, ...)`, for edits that loading does not run."""
    for node in nodes:
        if not isinstance(node, ast.Call) or _callee(node) not in ("insert", "append"):
            continue
        if ast.unparse(node.func).startswith("sys.path."):
            words, code = _texts(node.args), ast.unparse(node)
            levels = code.count("dirname(") + code.count(".parent") + code.count("parents[1]")
            starts = file.parents[levels - 1 : levels] or (file.parent, working_folder)
            yield from (Path(os.path.normpath(Path(start, *words))) for start in starts)


def _callee(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _texts(arguments: list[ast.expr]) -> list[str]:
    nodes = (node for one in arguments for node in ast.walk(one) if isinstance(node, ast.Constant))
    in_order = sorted(nodes, key=lambda node: (node.lineno, node.col_offset))
    return [one.value for one in in_order if isinstance(one.value, str) and "\0" not in one.value]
