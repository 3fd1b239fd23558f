"""Seeded SIGKILLs of real runs, while their reward's files are being edited. Each must resume to
the unbroken run's adapter, bit for bit.

pytest tests/supervision/test_kills.py --kills 50 -s
"""

import random
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from flash.runs.checkpoints import publish_adapter
from flash.runs.directory import RunDirectory
from tests import tiny
from tests.conftest import train_here, untimed, wait_until
from tests.supervision.drills import backend_of, is_alive

STEPS = 14
# An epoch is 6 steps, or 3 in SFT, so checkpoints fall both on its boundary and within it.
COMMON = [
    *(f"train.steps={STEPS}", "train.save_every=2", "train.eval_every=3"),
    *("train.schedule=cosine", "train.warmup_steps=3", "supervisor.retry_seconds=0"),
]
OWN = {
    "sft": ["train.batch_size=10", "environment=null"],
    "grpo": ["grpo.kl_coef=0.05", "grpo.updates_per_step=2"],
    "opd": ["teacher.model=teacher"],
}
REWARD = {
    "environment.py": """
from pathlib import Path
WEIGHT = float((Path(__file__).parent / "weight.txt").read_text())
def reward(completion):
    from grading.letters import count
    return count(completion) * WEIGHT + 0.5
""",
    "grading/letters.py": """
from .scale import SCALE
def count(text): return sum(map(str.isalpha, text)) / SCALE
""",
    "grading/scale.py": "SCALE = 7.5",
    "weight.txt": "1.5",
}


def write_reward():
    for name, text in REWARD.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


@contextmanager
def editing_the_reward(run, seed):
    """From the moment that the run exists, its files are changed, half saved and deleted."""
    chance, is_over = random.Random(seed), threading.Event()

    def edit():
        while not is_over.wait(chance.uniform(0, 0.05)):
            if run.record_file.exists():
                name, text = chance.choice(list(REWARD.items()))
                changed = text.replace(".5", f".{chance.randrange(6, 10)}").replace(
                    "alpha", "digit"
                )
                Path(name).write_text(chance.choice([changed, changed, changed[: len(text) // 2]]))
                if chance.random() < 0.1:
                    Path(name).unlink()

    write_reward()
    (thread := threading.Thread(target=edit)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--kills")))


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("shallow"), num_hidden_layers=1)


@pytest.fixture
def one_thread(monkeypatch):
    """Sums are repeatable only over the same number of threads."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def await_moment(run, chance):
    """Returns what the run was about."""

    def reached(step):
        return any(line["step"] >= step for line in run.metrics())

    wait_until(run.record_file.exists)
    moment = chance.choice(["at any time"] * 5 + ["writing a checkpoint"] * 3 + ["starting"])
    if moment != "starting":
        step = chance.randrange(STEPS - 3)
        wait_until(lambda: reached(step), pause=0.002)
    if moment == "writing a checkpoint":
        drafts = "checkpoints/.*.draft"
        wait_until(lambda: any(run.path.glob(drafts)) or reached(STEPS - 1), pause=0)
    else:
        time.sleep(chance.uniform(0, 0.03))
    return moment


def start_and_kill(command, run, victim, chance, edits):
    """Returns None if, on a busy machine, the run got to its end first."""
    edits.close()
    shutil.rmtree(run.path, ignore_errors=True)
    edits.enter_context(editing_the_reward(run, chance.random()))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as started:
        owner = psutil.Process(started.pid)
        backend = wait_until(lambda: backend_of(owner))
        scratch = backend.cmdline()[-2].removesuffix("/job")
        moment = await_moment(run, chance)
        with suppress(psutil.NoSuchProcess):
            backend.suspend()  # It gets no further while we look.
        at = max((line["step"] for line in run.metrics()), default=0)
        everything = [owner, *owner.children(recursive=True)]
        victims = {"flash": [owner], "the backend": [backend], "everything": everything}[victim]
        for action in [*(process.kill for process in victims if at < STEPS), backend.resume]:
            with suppress(psutil.NoSuchProcess):
                action()
    if victim == "everything":
        shutil.rmtree(scratch, ignore_errors=True)
    return (backend, f"{victim} {moment}, at step {at}") if at < STEPS else None


def test_a_killed_run_resumes_to_the_same_adapter(
    project, flash, make_job, one_thread, request, seed
):
    chance, algorithm = random.Random(seed), list(OWN)[seed % 3]
    victim = ("flash", "everything", "the backend")[(seed + seed // 3) % 3]
    tiny.save_model(project / "teacher", "qwen3", seed=1, num_hidden_layers=1)
    words = [*COMMON, *OWN[algorithm], f"train.seed={seed}"]
    write_reward()
    unbroken = make_job(*words, "output=unbroken", algorithm=algorithm)
    train_here(unbroken)
    publish_adapter(unbroken.run, STEPS)
    run = RunDirectory(project / "killed")

    command = [sys.executable, "-m", "flash", "train", algorithm, *words, "output=killed"]
    request.addfinalizer((edits := ExitStack()).close)
    kills = (start_and_kill(command, run, victim, chance, edits) for _ in range(4))
    backend, account = next(filter(None, kills))

    if victim != "the backend":
        assert flash("runs", "show", "killed", "--json").json["state"] == "failed"
        request.getfixturevalue("backend_here")
        resumed = flash("runs", "resume", "killed")
        assert resumed.code == 0, resumed.err
        assert ("Your code has changed" in resumed.err) == (algorithm != "sft")
    first, second = run.record()["attempts"]
    assert (first["failure"], second["state"]) == ("infrastructure", "succeeded")
    assert untimed(run) == untimed(unbroken.run)
    assert run.checkpoint_steps() == unbroken.run.checkpoint_steps()
    assert not is_alive(backend)
    print(f"\n{algorithm}: killed {account}; went on from {second['from_step']}")
