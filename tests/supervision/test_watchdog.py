"""Hangs, stops and cancels, with scripts standing in for the backend."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from flash.errors import InputError, RunError
from flash.runs.directory import RunDirectory
from flash.runs.events import Events
from flash.runs.heartbeat import Heartbeat
from flash.runs.jsonl import Follower
from flash.runs.owner import holder
from flash.supervision import stopping, watchdog
from flash.supervision.standby import Launch
from flash.supervision.stopping import StopRequests
from flash.supervision.supervisor import Attempt, supervise
from flash.teachers.waits import Wait
from tests.conftest import wait_until
from tests.launch.test_retries import SCRIPT
from tests.supervision.drills import is_alive

OWNER = """
import sys
from pathlib import Path
from flash.runs.directory import RunDirectory
from flash.supervision.supervisor import Launch, supervise

run = RunDirectory(Path(sys.argv[1]))
record = {"algorithm": "sft", "model": "m", "backend": "embedded", "steps": 9}
with run.create(record | {"created": "2026-01-01", "attempts": [{"state": "running"}]}):
    try:
        supervise(Launch(sys.argv[2:]), run, lambda _: None)
    except KeyboardInterrupt:
        run.finish("cancelled")
"""
ONE_STEP = "jsonl.append(run.metrics_file, [{'step': 1, 'loss': 1, 'step_seconds': 1}])\n"
SAVES_WHEN_ASKED = f"""{ONE_STEP}
while not run.stop_file.exists(): time.sleep(0.01)
time.sleep(0.3); save(1); time.sleep(99)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(watchdog, "cache_folders", lambda: {tmp_path / "cache"})
    return RunDirectory(tmp_path / "runs" / "a")


def script(run, code):
    return [sys.executable, "-c", SCRIPT, str(run.path), code]


def test_a_child_that_only_logs_has_hung_and_its_stack_is_saved(run):
    code = """
def poll_forever():
    while True:
        print("still waiting", flush=True); events.warn(str(time.time()), "?"); time.sleep(0.05)
Heartbeat(run).beat("generating"); poll_forever()
"""
    with run.create({}), pytest.raises(RunError, match="for 2 s while generating") as raised:
        Attempt(run, lambda _: None, StopRequests(run), 2).supervise(Launch(script(run, code)))
    assert raised.value.kind == "hang"
    assert "poll_forever" in (run.path / "logs" / "stacks-1.txt").read_text()


@pytest.fixture
def expires(run, monkeypatch):
    """Whether a watchdog with a limit of 10 s ends 30 s of some work, on a clock of our own."""
    run.log_file.parent.mkdir(parents=True)
    clock = [time.time()]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "time", lambda: clock[0])

    def watch(work, tick=1):
        dog = watchdog.Watchdog(Heartbeat(run), 10)
        for second in range(0, 30, tick):
            work(dog, second)
            clock[0] += tick
            if dog.has_expired():
                return True
        return False

    return watch


def test_beats_phases_and_steps_are_progress(run, expires):
    assert expires(lambda *_: None)
    assert not expires(lambda *_: Heartbeat(run).beat("generating"))
    assert not expires(lambda dog, _: dog.observe({"event": "metrics"}))
    assert not expires(lambda dog, n: dog.observe({"event": "phase", "time": n, "message": "x"}))


def test_a_reward_has_its_own_time_limit_on_top(run, expires):
    assert not expires(lambda _, second: second or Heartbeat(run).beat("scoring", 25))
    assert expires(lambda _, second: second or Heartbeat(run).beat("scoring", 15))


def test_a_wait_that_a_server_asks_for_is_no_hang(run, expires):
    def waiting(seconds):
        Events(run.events_file).wait(Wait(time.time() + seconds, "The teacher asks for a wait."))
        event = Follower(run.events_file).read()[-1]
        return lambda dog, second: second or dog.observe(event)

    assert not expires(waiting(25))
    assert expires(waiting(15))


def test_time_in_which_flash_was_suspended_does_not_count(expires):
    assert not expires(lambda *_: None, tick=15)


def test_a_download_or_a_compiled_kernel_is_progress(expires, tmp_path):
    (tmp_path / "cache").mkdir()
    (part := tmp_path / "cache" / "weights.incomplete").touch()
    assert not expires(lambda *_: os.utime(part, (time.time(), time.time())))
    assert expires(lambda *_: None)


@pytest.mark.skipif(sys.platform != "linux", reason="A copied system program may not start")
def test_a_compiler_is_progress_only_while_it_computes(expires, tmp_path):
    program = shutil.copy(shutil.which("sh"), tmp_path / "ptxas")
    with subprocess.Popen([program, "-c", "while :; do :; done"]) as started:
        compiler = psutil.Process(started.pid)

        def compute(dog, second):
            before = compiler.cpu_times()
            while second % 5 == 0 and compiler.cpu_times() == before:
                time.sleep(0.005)
            dog.observe_processes([compiler])

        try:
            assert not expires(compute)
            compiler.suspend()
            assert expires(lambda dog, _: dog.observe_processes([compiler]))
        finally:
            compiler.kill()


@pytest.fixture
def owner(run):
    started = []

    def start(code):
        started.append(
            subprocess.Popen([sys.executable, "-c", OWNER, run.path, *script(run, code)])
        )
        wait_until(lambda: run.log_file.exists() and "step 1" in run.log_file.read_text())
        return psutil.Process(started[0].pid)

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_a_checkpoint(run, owner, number):
    process = owner(SAVES_WHEN_ASKED)
    process.send_signal(number)
    process.wait(30)
    assert (run.record()["state"], run.checkpoint_steps()) == ("cancelled", [1])


def test_a_closed_terminal_waits_for_a_checkpoint_too(run):
    def closed(_):
        raise BrokenPipeError

    with run.create({}), pytest.raises(KeyboardInterrupt):
        supervise(Launch(script(run, SAVES_WHEN_ASKED)), run, closed)
    assert run.checkpoint_steps() == [1]


def test_a_second_ctrl_c_does_not_wait(run, owner):
    process = owner(ONE_STEP + "time.sleep(99)")
    process.send_signal(signal.SIGINT)
    time.sleep(stopping.ECHO_SECONDS + 0.3)
    assert run.is_owned()
    process.send_signal(signal.SIGINT)
    process.wait(20)
    assert run.record()["state"] == "cancelled"


@pytest.mark.parametrize("words, saved", [((), [1]), (("--now",), [])])
def test_cancel_returns_when_nothing_is_left(run, owner, flash, words, saved):
    family = owner(SAVES_WHEN_ASKED if saved else ONE_STEP + "time.sleep(99)").children()
    summary = flash("runs", "cancel", *words, "--json").json
    assert (summary["state"], summary["checkpoints"]) == ("cancelled", saved)
    assert family and not any(map(is_alive, family))
    assert "not running" in flash("runs", "cancel", "a").out
    assert "No run in ./runs is running" in flash("runs", "cancel").err


def test_following_a_log_ends_with_the_run(run, owner, flash):
    owner(ONE_STEP + "time.sleep(1); print('10%\\r100%'); print('last', end='', flush=True)")
    followed = flash("runs", "logs", "--follow", "--json").out.splitlines()
    assert [json.loads(line)["line"] for line in followed[1:]] == ["100%", "last"]
    assert flash("runs", "logs", "-n", "1", "--json").json["lines"] == ["100%", "last"]


def test_a_frozen_child_does_not_outlive_a_killed_flash(run, owner):
    process = owner(ONE_STEP + "os.kill(os.getpid(), signal.SIGSTOP)")
    family = process.children()
    process.kill()
    process.wait(20)
    assert run.record()["state"] == "failed"
    with run.own():  # It waits for them, so that they cannot write under the next owner.
        wait_until(lambda: not any(map(is_alive, family)), seconds=2)


def test_cancel_never_signals_a_process_that_took_over_the_owners_id(run, monkeypatch):
    monkeypatch.setattr(stopping, "UNANSWERED_SECONDS", 0.2)
    with subprocess.Popen(["sleep", "100"]) as bystander, run.create({}):
        try:
            signed = json.loads(run.lock_file.read_text())
            assert holder(run.lock_file).pid == os.getpid()
            started = psutil.Process(bystander.pid).create_time()
            earlier = {"pid": bystander.pid, "started": started - 60}
            run.lock_file.write_text(json.dumps(signed | earlier))
            with pytest.raises(InputError, match="does not answer"):
                stopping.cancel(run)
            assert bystander.poll() is None
        finally:
            bystander.kill()


def test_a_folder_left_by_a_kill_before_the_run_began_can_be_used(run):
    with pytest.raises(KeyboardInterrupt), run.create({}, lambda: interrupt(run)):
        pass
    with run.create({}), pytest.raises(InputError, match="never overwrites"):
        run.check_unused()


def interrupt(run):
    run.write_text("config.yaml", "")
    with pytest.raises(InputError, match="never overwrites"):
        run.check_unused()
    raise KeyboardInterrupt
