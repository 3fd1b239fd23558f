"""The supervisor, with scripts standing in for a backend."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from flash.errors import InputError, RunError
from flash.hardware.processes import ProcessFamily
from flash.redact import environment_secrets, redact
from flash.runs.directory import RunDirectory, atomic_folder
from flash.runs.jsonl import Follower
from flash.supervision.supervisor import Launch, supervise
from tests.conftest import wait_until

CHILD = """
import os, signal, subprocess, sys, time
from pathlib import Path
from flash.training.child import run_supervised
from flash.runs.directory import RunDirectory
from flash.hardware import processes

processes.GRACE_SECONDS = 1
run = RunDirectory(Path(sys.argv[1]))

def start_helpers():
    stubborn = ["sh", "-c", "trap '' TERM; exec sleep 100"]
    helpers = [
        subprocess.Popen(["sleep", "100"]),
        subprocess.Popen(stubborn, process_group=0),
        subprocess.Popen(["sleep", "100"], start_new_session=True),
    ]
    time.sleep(1.5)
    (run.path / "pids").write_text(" ".join([str(os.getpid()), *(str(h.pid) for h in helpers)]))

run_supervised(lambda events: exec(sys.argv[2], globals() | {"events": events}), run)
"""
PARENT = """
import sys
from pathlib import Path
from flash.hardware import processes
from flash.runs.directory import RunDirectory
from flash.supervision.supervisor import Launch, supervise

processes.GRACE_SECONDS = 1
run = RunDirectory(Path(sys.argv[1]))
with run.create({}):
    supervise(Launch(sys.argv[2:]), run, print)
"""


@pytest.fixture
def run(tmp_path):
    return RunDirectory(tmp_path / "run")


def child(run, code):
    return [sys.executable, "-c", CHILD, str(run.path), code]


def failure(run, code):
    with run.create({}), pytest.raises(RunError) as raised:
        supervise(Launch(child(run, code)), run, lambda _: None)
    return str(raised.value)


def survivors(run):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in map(int, (run.path / "pids").read_text().split()) if is_alive(pid)]


def test_a_failure_shows_its_root_cause_and_leaves_nothing_running(run, monkeypatch):
    monkeypatch.setattr("flash.hardware.processes.GRACE_SECONDS", 1)
    bystander = subprocess.Popen(["sleep", "100"])
    try:
        code = "start_helpers(); raise RuntimeError('outer') from MemoryError('CUDA out of memory')"
        message = failure(run, code)
        assert bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()
    assert message.startswith("MemoryError: CUDA out of memory")
    assert "engine.micro_batch_tokens" in message and len(message.splitlines()) < 5
    assert "RuntimeError: outer" in run.log_file.read_text()
    assert survivors(run) == []


@pytest.mark.parametrize(
    "code, cause",
    [
        ("events.error('the engine broke'); raise OSError('its echo')", "the engine broke"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "lack of host memory"),
        ("print('last words', flush=True); os._exit(0)", "last words"),
    ],
)
def test_every_other_ending_is_explained(run, code, cause):
    assert cause in failure(run, code)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_flash_ends_its_children(run, number):
    command = [
        sys.executable,
        "-c",
        PARENT,
        run.path,
        *child(run, "start_helpers(); time.sleep(99)"),
    ]
    parent = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    wait_until(lambda: (run.path / "pids").exists() and (run.path / "pids").read_text())
    assert run.record()["state"] == "running"
    os.kill(parent.pid, number)
    parent.wait(30)
    wait_until(lambda: not survivors(run))
    assert run.record()["state"] != "running"


@pytest.mark.skipif(sys.platform != "linux", reason="Linux shows such a process as a zombie")
def test_a_process_whose_first_thread_has_ended_is_ended_too():
    code = """
import ctypes, threading, time
threading.Thread(target=time.sleep, args=[100]).start()
ctypes.CDLL(None).pthread_exit(None)
"""
    process = subprocess.Popen([sys.executable, "-c", code], start_new_session=True)
    wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
    ProcessFamily(process.pid).end()
    assert process.wait(5) == -signal.SIGTERM


def test_secrets_reach_no_file(run, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "swordfish-123")
    environment_secrets.cache_clear()
    code = "key = os.environ['JUDGE_API_KEY']; print(key); raise OSError('refused ' + key)"
    assert failure(run, code).startswith("OSError: refused [redacted]")
    environment_secrets.cache_clear()
    assert not any(b"swordfish" in p.read_bytes() for p in run.path.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    "text, expected",
    [
        ("https://me:pw@host/x", "https://[redacted]@host/x"),
        ("GET /x?api_key=abcdefgh12&y=1", "GET /x?api_key=[redacted]&y=1"),
        ("Authorization: Bearer abc.def-12345", "Authorization: Bearer [redacted]"),
        ("serve --api-key=abc", "serve --api-key=[redacted]"),
        (
            "Say token=YOUR_ANSWER, a Bearer instrument",
            "Say token=YOUR_ANSWER, a Bearer instrument",
        ),
        ("serve --api-key abc123456 --x", "serve --api-key [redacted] --x"),
        ("the --token argument", "the --token argument"),
        ("Authorization: Basic bWU6cHc6cHc=", "Authorization: Basic [redacted]"),
        ("https://host/x?key=abcdefgh12", "https://host/x?key=[redacted]"),
        ("id AKIA" + "A" * 16, "id [redacted]"),
        ("use hf_" + "a" * 30, "use [redacted]"),
        (
            "max_tokens=123456789 eos_token='<|im_end|>'",
            "max_tokens=123456789 eos_token='<|im_end|>'",
        ),
    ],
)
def test_secrets_are_known_by_their_shape(text, expected):
    assert redact(text) == expected


def test_a_secret_is_known_line_by_line_and_inside_a_url(monkeypatch):
    monkeypatch.setenv("A_KEY", "first-line-1\nsecond-line-2")
    monkeypatch.setenv("B_PASSWORD", "sword/fish+1")
    environment_secrets.cache_clear()
    redacted = redact("second-line-2 /login/sword%2Ffish%2B1")
    environment_secrets.cache_clear()
    assert redacted == "[redacted] /login/[redacted]"


def test_a_half_written_line_is_read_only_once_it_is_whole(tmp_path):
    path = tmp_path / "lines"
    follower = Follower(path)
    path.write_text('{"a": 1}\n{"a"')
    assert follower.read() == [{"a": 1}]
    path.write_text('{"a": 1}\n{"a": 2}\n')
    assert follower.read() == [{"a": 2}]


def test_a_folder_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(OSError, match="full"), atomic_folder(tmp_path / "step-1") as folder:
        (folder / "half").touch()
        raise OSError("disk full")
    assert list(tmp_path.iterdir()) == []


def test_a_run_from_a_newer_release_is_not_misread(run):
    with run.create({"format": 2}), pytest.raises(InputError, match="newer Flash"):
        run.record()
