"""Runs the commands in the README, in the walkthrough and at the top of each shipped config.

Tiny models and made-up rows stand in for the Hub's, and every run is cut to two short steps.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zlib
from dataclasses import replace
from functools import cache
from importlib import import_module
from itertools import islice
from pathlib import Path

import openai
import pytest

import flash as api
from flash.config.load import load_config
from flash.config.schema import KEYS
from flash.data.readers.sources import read_source
from flash.environments.pool import RewardPool
from tests import tiny
from tests.environments.rewards.test_judge import server as judge_server  # noqa: F401
from tests.environments.rewards.test_ranking import by_letters_in_json

ROOT = Path(__file__).parents[1]
# These need a library's own Python, which environments/test_libraries.py runs.
LIBRARIES = ("openenv", "verifiers")
SHIPPED = (path for path in ROOT.glob("examples/*/*.yaml") if path.parent.name not in LIBRARIES)
CONFIGS = sorted(path.relative_to(ROOT) for path in SHIPPED)
# Whatever a command asks for, it runs here and reaches no other machine.
HERE = ["worker=null", "tracking=null", "teacher.url=null", "teacher.api_key_env=null"]
SHORT = {
    "train.steps": 2,
    "train.warmup_steps": 0,
    "train.batch_size": 4,
    "rollout.prompts_per_step": 4,
    "rollout.max_completion_tokens": 4,
    "rollout.max_prompt_tokens": 4000,  # The tiny tokenizer spends a token on each byte.
    "eval.max_rows": 6,
    "data.image_processor_kwargs": "{}",
}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    @cache
    def model(name):
        folder = tmp_path_factory.mktemp("hub")
        if "VL" in name:
            return tiny.save_vision_model(folder, num_hidden_layers=1)
        sizes = {"num_hidden_layers": 1, "max_position_embeddings": 16384}
        return tiny.save_model(folder, seed=zlib.crc32(name.encode()), **sizes)

    return model


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    copy = tmp_path_factory.mktemp("clone") / "examples"
    return shutil.copytree(ROOT / "examples", copy, ignore=shutil.ignore_patterns("runs"))


@cache
def run_once(examples, *script):
    """An example's script writes its data beside itself, for all its configs."""
    subprocess.run([sys.executable, *script], check=True)


@pytest.fixture
def shell(tmp_path, monkeypatch, flash, children_here, stand_in, examples):
    """Runs one line, in a copy of the clone's examples. Returns the result if it is Flash's."""
    (tmp_path / "examples").symlink_to(examples)
    monkeypatch.chdir(tmp_path)
    settings = dict(SHORT)

    def load_short(algorithm, path, assignments, **more):
        short = [
            f"{key}={value}"
            for key, value in settings.items()
            if key in KEYS or key.startswith("environment.")
        ]
        return load_config(algorithm, path, [*assignments, *short, *HERE], **more)

    def hub_values(name, subset, split, *_):
        return ({"question": f"{split}: {n} + 1?", "answer": f"#### {n + 1}"} for n in range(16))

    def first_rows(*source):
        return (islice(rows, 32) for rows in read_source(*source))

    def ask_and_stop(server):
        with openai.OpenAI(base_url=server.url, api_key="unused") as client:
            hello = [{"role": "user", "content": "Hello"}]
            reply = client.chat.completions.create(model=server.model, messages=hello, max_tokens=2)
        assert reply.usage.completion_tokens

    for module in ("flash.api.training", "flash.launch.hosted"):
        import_module(module)  # First imported later, it would keep the stand-in.
    monkeypatch.setattr("flash.config.load.load_config", load_short)
    monkeypatch.setattr("flash.data.prepare.read_source", first_rows)
    monkeypatch.setattr("flash.models.files._download", lambda name, *_: stand_in(name))
    monkeypatch.setattr("flash.data.readers.typed._hub_values", hub_values)
    monkeypatch.setattr("flash.serving.server.Server.wait", ask_and_stop)

    def run(words):
        match words:
            case ["flash", "serve", *rest]:
                return flash("serve", *rest, "--port", 0)
            case ["flash", "worker", "start", *rest]:
                # Its processes would lack these stand-ins. launch/test_warm_worker.py starts one.
                return flash("worker", "start", *rest, "--help")
            case ["flash", "chat", *rest]:
                return flash("chat", *rest, "-m", "Hello", "--max-tokens", 4)
            case ["flash", *rest]:
                return flash(*(word for word in rest if word != "--detach"))
            case ["cd", folder]:
                os.chdir(folder)
            case ["python", *rest]:
                run_once(examples, *rest)
            case ["make", *rest]:
                subprocess.run(
                    ["make", "--dry-run", *rest], cwd=ROOT, check=True, capture_output=True
                )
            case ["source", ".venv/bin/activate"] | ["pip", "install", *_]:
                pass
            case _:
                pytest.fail(f"Teach this test to run: {shlex.join(words)}")
        return None

    run.settings = settings
    return run


def commands(lines):
    pieces = (piece for line in lines for piece in line.split(" && "))
    return [words for piece in pieces if (words := shlex.split(piece, comments=True))]


def is_fine(result):
    return result is None or result.code == 0


@pytest.fixture
def untied_rewards(monkeypatch):
    """A random model earns nothing on a real task, so each reward gains a trifle by its text."""
    score = RewardPool._score

    def untied(found, completion):
        if found.value is None:
            return found  # A reward that fails or abstains still teaches nothing.
        return replace(found, value=found.value + zlib.crc32(ascii(completion).encode()) / 2**36)

    def score_untied(pool, example, completions):
        return list(map(untied, score(pool, example, completions), completions))

    monkeypatch.setattr(RewardPool, "_score", score_untied)


@pytest.mark.parametrize("page", ["README.md", "docs/walkthrough.md"])
def test_a_pages_commands_work_in_order(shell, page):
    # Enough that a random model writes a digit somewhere, which the first task's reward needs.
    shell.settings["rollout.group_size"] = 32
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    found, clone = commands("".join(blocks).replace("\\\n", " ").splitlines()), Path.cwd()
    assert sum(words[0] == "flash" for words in found) >= 4
    for words in found:
        if any(word.startswith("examples/") for word in words):
            os.chdir(clone)
        if page != "README.md" and words[:2] == ["flash", "serve"]:
            continue  # A server takes seconds to start, and the README's is the same.
        result = shell(words)
        assert is_fine(result), f"{shlex.join(words)}\n{result.err}"


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_a_shipped_config_trains_by_the_commands_at_its_top(shell, untied_rewards, config, request):
    if "judge" in config.parts:
        judge = request.getfixturevalue("judge_server")
        judge.answer = by_letters_in_json
        shell.settings["environment.judge.url"] = f"http://127.0.0.1:{judge.server_port}"
        shell.settings["environment.positive"] = "null"  # It would download a classifier.
    algorithm = config.stem if config.stem in ("sft", "opd", "dpo") else "grpo"
    listed = commands(re.findall(r"^#   (\S.*)", config.read_text(), re.MULTILINE))
    for words in listed or [["flash", "train", algorithm, str(config)]]:
        result = shell(words)
        if result and result.code == 2 and any(w[:2] == ["pip", "install"] for w in listed):
            pytest.skip(f"It needs a further package: {result.err}")
        assert is_fine(result), f"{shlex.join(words)}\n{result.err}"
    runs = [api.Run(record.parent) for record in Path().rglob("run.json")]
    assert {(run.state, len(run.metrics())) for run in runs} == {("succeeded", 2)}
    assert all(run.adapter for run in runs)
    assert shell(["flash", "plan", algorithm, str(config), "--gpu", "h100"]).code == 0
