"""What the user's processes get from a snapshot, whatever happens to the originals."""

import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

from flash.config.load import load_config
from flash.data.store import Example
from flash.environments.pools import start_pools
from flash.errors import InputError
from flash.launch.snapshots import staged
from flash.snapshot import script, store
from flash.snapshot.files import is_secret

KEY = "sk-" + "made0up" * 4


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text))


def held(snapshot):
    return {str(path.relative_to(snapshot.folder)) for path in snapshot.originals()}


@pytest.fixture
def stage(project, tmp_path_factory):
    def take(*words):
        return staged(load_config("grpo", None, words), tmp_path_factory.mktemp("scratch"))

    return take


@pytest.fixture
def start():
    """Starts a config's processes afresh, as a retry does."""
    with ExitStack() as stack:
        yield lambda loaded: stack.enter_context(
            start_pools("grpo", loaded.config, 1, snapshot=loaded.origins.snapshot)
        )


def score(pools, completion=""):
    example = Example("row", {}, [{"role": "user", "content": "Hi"}], [])
    (result,) = pools.rewards.score([(example, completion)])
    return result


def test_each_way_to_import_gets_the_copy_and_files_beside_it_are_found(project, stage, start):
    reward = """
        import importlib.util, multiprocessing, os, sys
        from pathlib import Path
        from pack.inner import VALUE
        HERE = Path(__file__).resolve().parent
        sys.path.append(str(HERE.parent / "Computed".lower()))
        spec = importlib.util.spec_from_file_location("by_path", HERE / "by-path.py")
        spec.loader.exec_module(by_path := importlib.util.module_from_spec(spec))

        def _own(): return 1

        def reward(completion):
            import in_function, on_computed_path, spaced.leaf
            sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "lib"))
            import on_late_path
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                spawned = pool.apply(_own)
            modules = (in_function, on_computed_path, spaced.leaf, on_late_path, by_path)
            modules += (importlib.import_module("by_name"),)
            files = [(HERE / "words.txt").read_text(), open("in-cwd.txt").read()]
            return VALUE + spawned + sum(one.VALUE for one in modules) + sum(map(int, files))
    """
    modules = ["code/pack/base.py", "code/in_function.py", "code/spaced/leaf.py", "code/by_name.py"]
    modules += ["code/by-path.py", "computed/on_computed_path.py", "lib/on_late_path.py"]
    write(project, dict.fromkeys([*modules, "code/unused.py"], "VALUE = 1"))
    write(project, {"code/pack/__init__.py": "", "code/pack/inner.py": "from .base import VALUE"})
    write(project, {"code/grade.py": reward, "code/words.txt": "1", "in-cwd.txt": "1"})
    loaded = stage("environment=code/grade.py")
    first = start(loaded)
    first.rewards.check_columns({})

    write(project, dict.fromkeys(modules, "VALUE = 100"))
    write(project, {"code/grade.py": reward.replace("return 1", "return 100")})
    assert (score(first).error, score(first).value) == (None, 10)
    for folder in ("code", "computed", "lib"):
        shutil.rmtree(project / folder)
    write(project, {"in-cwd.txt": "100"})
    assert score(start(loaded)).value == 10
    assert not any("unused" in name for name in held(loaded.origins.snapshot))


def test_a_module_that_nothing_foretells_comes_in_one_version(project, stage, start):
    late = """
        import importlib, pathlib, tempfile

        def reward(completion):
            with tempfile.TemporaryDirectory() as sandbox:
                pathlib.Path(sandbox, "late.py").touch()
            return importlib.import_module(completion).X
    """
    write(project, {"environment.py": late, "late.py": "X = 1"})
    loaded = stage()
    first, second = start(loaded), start(loaded)
    assert score(first, "late").value == 1
    write(project, {"late.py": "X = 100"})
    assert score(second, "late").value == 1
    assert loaded.origins.snapshot.changed() == [project / "late.py"]


def test_what_the_code_writes_is_what_it_reads_back(project, stage, start):
    reward = """
        import importlib.util, subprocess
        from pathlib import Path

        def reward(completion):
            calls = int(Path("calls.txt").read_text()) + 1
            Path("calls.txt").write_text(str(calls))
            subprocess.run(f"echo {completion} > out.txt", shell=True)
            Path("answer.py").write_text(f"X = {completion}")
            spec = importlib.util.spec_from_file_location("answer", "answer.py")
            spec.loader.exec_module(answer := importlib.util.module_from_spec(spec))
            return {"score": answer.X, "calls": calls, "out": int(Path("out.txt").read_text())}
    """
    write(project, {"environment.py": reward, "calls.txt": "0", "out.txt": "0", "answer.py": ""})
    pools = start(loaded := stage())
    for calls, number in enumerate((5, 60, 700), 1):
        result = score(pools, str(number))
        assert (result.value, result.parts) == (number, {"calls": calls, "out": number})
    assert held(loaded.origins.snapshot) == {"environment.py"}


def test_a_traceback_names_the_users_file_and_shows_the_line_that_ran(project, stage, start):
    write(project, {"environment.py": "def reward(completion):\n    return 1 / 0"})
    loaded = stage()
    write(project, {"environment.py": "def reward(completion):\n    return 2"})
    error = score(start(loaded)).error
    assert f'File "{project}/environment.py", line 2' in error and "return 1 / 0" in error


def test_secrets_are_read_but_not_copied(project, stage, start, tmp_path_factory):
    reward = """
        import settings
        NAMES = (".env", "credentials.json", "judge.txt", "judge.yaml")
        TEXTS = [open(name).read() for name in NAMES] + [settings.KEY]
        def reward(completion): return settings.X * sum("made0up" in text for text in TEXTS)
    """
    write(project, {"environment.py": reward, "settings.py": f"X, KEY = 1, '{KEY}'"})
    write(project, {".env": "A=made0up", "credentials.json": "made0up", "judge.txt": "made0up" * 3})
    write(project, {"judge.yaml": "url: here\napi_key: made0up"})
    loaded = stage()
    write(project, {"settings.py": f"X, KEY = 100, '{KEY}'"})
    assert score(start(loaded)).value == 5
    snapshot = loaded.origins.snapshot
    assert held(snapshot) == {"environment.py", "settings.py.withheld"}
    assert not any(b"sk-" in path.read_bytes() for path in snapshot.originals())

    # A later command has only the checksum. It accepts another key, but no other edit.
    with pytest.raises(InputError, match=r"settings\.py: has changed.*--update-code"):
        staged(loaded, tmp_path_factory.mktemp("later"))
    write(project, {"settings.py": f"X, KEY = 1, '{KEY}2'"})
    assert score(start(staged(loaded, tmp_path_factory.mktemp("later")))).value == 5


@pytest.mark.parametrize(
    "name, text, expected",
    [
        ("prod.env", "", True),
        ("id_ed25519", "", True),
        ("hf_token.txt", "", True),
        ("client.py", "OPENAI_API_KEY = 'abcd1234efgh'", True),
        ("account.json", '{"type": "x", "private_key": "abc"}', True),
        ("credentials.py", "", True),
        ("password_game.py", "def reward(completion, password): ...", False),
        ("keywords.txt", "apple\npear\n", False),
        ("tokens.py", "eos_token = '<|endoftext|>'\nkey = os.environ['API_KEY']", False),
        ("rubric.txt", "The key point: be brief.", False),
    ],
)
def test_what_counts_as_a_secret(name, text, expected):
    assert is_secret(name, text.encode()) == expected


def test_code_past_the_limit_is_refused_and_data_past_it_stays_in_place(
    project, stage, monkeypatch
):
    monkeypatch.setattr(store, "LIMIT_BYTES", 1 << 20)
    write(project, {"big.txt": "a b " * (1 << 17), "table.py": "#" * (1 << 20)})
    assert stage().origins.snapshot.keep_data(project / "big.txt") is None
    write(project, {"environment.py": "import table"})
    with pytest.raises(InputError, match=r"table\.py: takes the run's copy of your code past 1 M"):
        stage()


@pytest.mark.parametrize("command", ["srv/server.py", f"{sys.executable} -u -m srv.server"])
def test_an_environment_its_tools_and_its_server_run_from_the_copy(project, stage, start, command):
    server = """
        from pathlib import Path
        from mcp.server import MCPServer
        names = __import__('srv.names', fromlist='*') if __package__ else __import__('names')
        server = MCPServer("shop")
        word = (Path(__file__).parent / "word.txt").read_text()
        server.tool(name=f"{names.NAME}_{word}")(lambda: 1)
        if __name__ == "__main__":
            server.run()
    """
    game = "import flash\nclass Game(flash.Environment):\n    def score(self): return 1"
    files = {"environment.py": game, "tools.py": "def add(a: int): ...", "srv/server.py": server}
    write(project, files | {"srv/names.py": "NAME = 'old'", "srv/word.txt": "word"})
    loaded = stage("tools.functions=tools.py", f"tools.mcp={command}")
    assert " -m " not in command or start(loaded).environments.info  # As a run's first check does.
    write(project, dict.fromkeys([*files, "srv/names.py"], "half an edit"))
    info = start(loaded).environments.info
    assert [tool["function"]["name"] for tool in info.tools] == ["add", "old_word"]
    assert "score" in info.methods


@pytest.mark.parametrize("version, said", [("3.10", "served"), ("3.9", "must be 3.10 or newer")])
def test_a_servers_own_python_may_be_older_than_flashs(tmp_path, version, said):
    installed = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    if not (python := installed[0] if installed else shutil.which(f"python{version}")):
        pytest.skip(f"needs Python {version}")
    write(tmp_path, {"server.py": "raise SystemExit('served')"})
    command = [python, "-B", script.__file__, tmp_path / "server.py"]
    assert said in subprocess.run(command, capture_output=True, text=True, check=False).stderr
