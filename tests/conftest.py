import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from tempfile import TemporaryDirectory

import pytest
import typer
import yaml
from hypothesis import HealthCheck, settings

from flash.startup import collect_garbage_rarely
from tests import tiny
from tests.forking import server

pytest_plugins = ["tests.finished_run", "tests.slow"]
# `make gpu-test` runs those, without this file.
collect_ignore = ["gpu"]
# engines/test_vllm.py runs these, in a process that can import vLLM.
collect_ignore += ["engines/with_vllm"]
os.environ["HF_HUB_OFFLINE"] = "1"
# The suite tests the same things on a machine with a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# With torch and transformers loaded, a full collection takes a good part of a second.
collect_garbage_rarely()
# No test can cut the power, so none needs to wait for the disk.
os.fsync = lambda file: None
# Each of the many commands that run in this process would build the parser again.
typer.main.get_command = cache(typer.main.get_command)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

LETTERS_REWARD = """
def reward(completion):
    letters = sum(character.isascii() and character.isalpha() for character in completion)
    return {"score": letters / 8, "length": len(completion)}
"""


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=3, help="How many seeds test_kills.py runs.")


def pytest_configure(config):
    # Prepared data stays out of the real home folder.
    prepared = TemporaryDirectory(prefix="flash-cache-")
    os.environ["FLASH_CACHE_DIR"] = prepared.name
    config.add_cleanup(prepared.cleanup)
    # pytest's workers, and a pytest that a test starts, inherit the first one's.
    if "TESTS_CACHE_DIR" not in os.environ:
        shared = TemporaryDirectory(prefix="flash-tests-")
        os.environ["TESTS_CACHE_DIR"] = shared.name
        config.add_cleanup(shared.cleanup)
    import_module("tests.startup")
    if sys.platform == "linux":
        server.install()
        server.hide_from_psutil()
        config.add_cleanup(server.stop_all)


@pytest.fixture
def fresh_processes(monkeypatch):
    """Flash's processes start as a user's do, and not from tests/forking/server.py."""
    monkeypatch.setattr(subprocess, "_fork_exec", server.fork_exec)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def project(tmp_path, tiny_model, monkeypatch):
    """The current folder, holding a config whose reward a tiny model can learn."""
    write_project(tmp_path, tiny_model)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_project(folder, model):
    rows = [{"prompt": f"Say {'hi' * (n % 5)} {n}", "answer": str(n)} for n in range(40)]
    tiny.write_rows(folder / "train.jsonl", rows[:24])
    tiny.write_rows(folder / "test.jsonl", rows[24:])
    (folder / "environment.py").write_text(LETTERS_REWARD)
    config = {
        "model": str(model),
        "data": {"train": "train.jsonl", "eval": "test.jsonl"},
        "environment": "environment.py",
        "lora": {"rank": 4},
        "train": {"steps": 2, "learning_rate": 0.01},
        "rollout": {"prompts_per_step": 4, "group_size": 4, "max_completion_tokens": 8},
        "eval": {"temperature": 1.0},
    }
    (folder / "flash.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


@pytest.fixture
def secret(monkeypatch):
    """Sets a variable, or with None removes it, so that redaction notices."""
    from flash.redact import environment_secrets

    def export(name, value):
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
        environment_secrets.cache_clear()

    yield export
    environment_secrets.cache_clear()


class Result:
    def __init__(self, code, out, err):
        self.code, self.out, self.err = code, out, err

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def flash(monkeypatch, capfd):
    """Runs the command in this process, which spares each test an import of torch."""
    from flash.cli.app import main

    def run(*words):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["flash", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Result(ended.value.code or 0, *capfd.readouterr())

    return run


@pytest.fixture
def make_job(project, tmp_path_factory):
    """The job that `flash train` would hand to a backend."""
    from flash.config.load import load_config
    from flash.launch import planning

    def make(*assignments, algorithm="grpo"):
        scratch = tmp_path_factory.mktemp("scratch")
        loaded = load_config(algorithm, None, assignments)
        job = planning.make_job(planning.plan_run(loaded, scratch, will_train=False), scratch)
        job.run.log_file.parent.mkdir(parents=True)
        return job

    return make


@pytest.fixture
def backend_here(monkeypatch):
    """Makes `flash` run its backend in this process, which spares seconds of imports."""
    from flash.backends.embedded.__main__ import work
    from flash.errors import Stopped
    from flash.runs.events import Events
    from flash.runs.job import Job
    from flash.supervision.supervisor import Attempt

    def supervise(attempt, launch):
        job = Job.load(launch.command[-2])
        try:
            work(job, Events(job.run.events_file))
        except Stopped:
            raise KeyboardInterrupt from None
        finally:
            attempt._relay()

    monkeypatch.setattr(Attempt, "supervise", supervise)
    monkeypatch.setattr("flash.launch.local.backend_standing_by", lambda *_: nullcontext())


def many_held_out_rows(project):
    """Enough of them that sampling noise does not decide a test."""
    rows = [{"prompt": f"Say {'hi' * (n % 5)} {n}", "answer": str(n)} for n in range(24, 280)]
    tiny.write_rows(project / "test.jsonl", rows)


def wait_until(condition, seconds=200, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(pause)
    return value


def untimed(run):
    """All that a run computed, which is the same however often it was stopped."""
    metrics = [{k: v for k, v in line.items() if "_seconds" not in k} for line in run.metrics()]
    samples = run.samples_file.read_text() if run.samples_file.exists() else ""
    return metrics, samples, (run.adapter / "adapter_model.safetensors").read_bytes()


def train_here(job):
    """Runs a job on the embedded backend in this process, and returns its steps' metrics."""
    from flash.backends.embedded.__main__ import work
    from flash.runs.events import Events

    work(job, Events(job.run.events_file))
    return [line for line in job.run.metrics() if "loss" in line]
