"""Keeps libraries that pass a model's text to eval() from running it as a program.

SymPy's parser does that, and so do several of reasoning-gym's scorers.
"""

import builtins
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType, ModuleType
from typing import Any

_SYMPY_PARSER = "sympy.parsing.sympy_parser"
_MATHS = frozenset(
    (
        *("Symbol", "Function", "Integer", "Float", "Rational", "Add", "Mul", "Pow", "Mod"),
        *("E", "I", "pi", "oo", "Abs", "abs", "Max", "Min", "floor", "ceiling", "sign"),
        *("sqrt", "cbrt", "root", "exp", "log", "ln", "factorial", "factorial2", "binomial"),
        *(
            f"{inverse}{name}{hyperbolic}"
            for inverse in ("", "a")
            for name in ("sin", "cos", "tan", "cot", "sec", "csc")
            for hyperbolic in ("", "h")
        ),
    )
)


@contextmanager
def formulas_only(modules: Sequence[ModuleType] = ()) -> Iterator[None]:
    """In these modules and SymPy's parser, eval() takes only literals, operators and maths."""
    __import__(_SYMPY_PARSER)
    spaces = [vars(module) for module in (sys.modules[_SYMPY_PARSER], *modules)]
    for space in spaces:
        space["eval"] = _evaluate
    try:
        yield
    finally:
        for space in spaces:
            space.pop("eval", None)


def _evaluate(
    source: str | CodeType,
    functions: Mapping[str, Any] | None = None,
    symbols: Mapping[str, Any] | None = None,
) -> Any:
    """A string given to a SymPy function is parsed in turn, so it comes through here too."""
    code = compile(source.strip(), "<answer>", "eval") if isinstance(source, str) else source
    known = {name: value for name, value in (functions or {}).items() if name in _MATHS}
    known |= symbols or {}
    # The names include those of attributes. A lambda or a comprehension is code of its own.
    has_own_code = any(isinstance(constant, CodeType) for constant in code.co_consts)
    if has_own_code or not known.keys() >= set(code.co_names):
        raise ValueError("not a formula")
    return builtins.eval(code, {"__builtins__": {}}, known)
