"""Sorting failures and trying again, with scripts standing in for the backend."""

import errno
import pickle
import sys

import pytest

from flash.config.load import load_config
from flash.errors import InputError, RunError
from flash.launch import local, recovery
from flash.launch.planning import plan_run
from flash.runs.failures import classify
from flash.supervision.failures import diagnose, lacks_host_memory
from flash.supervision.standby import Launch

SCRIPT = """
import os, signal, sys, time
from pathlib import Path
from flash.errors import RunError
from flash.runs import jsonl
from flash.runs.checkpoints import save_checkpoint
from flash.training.child import run_supervised
from flash.runs.directory import RunDirectory
from flash.runs.heartbeat import Heartbeat

run = RunDirectory(Path(sys.argv[1]))

def save(step):
    names = ("adapter_config.json", "adapter_model.safetensors")
    save_checkpoint(run, step, lambda folder: [(folder / name).touch() for name in names])

run_supervised(lambda events: exec(sys.argv[2], globals() | {"events": events}), run)
"""
FINISH, DROP = "save(9)", "raise ConnectionResetError('reset')"
NO_MEMORY = "Heartbeat(run).beat('updating'); raise RuntimeError('CUDA out of memory')"


@pytest.fixture
def attempts(project, tmp_path_factory, monkeypatch):
    """Runs one script for each attempt. Returns the run, each attempt's job, and the failure."""

    def run(scripts, *words):
        def launch_for(job):
            jobs.append(job)
            return Launch([sys.executable, "-c", SCRIPT, str(job.run.path), scripts[len(jobs) - 1]])

        jobs, scratch = [], tmp_path_factory.mktemp("scratch")
        monkeypatch.setattr(recovery, "launch_for", launch_for)
        words = ["train.steps=9", "supervisor.retry_seconds=0", *words]
        planned = plan_run(load_config("grpo", None, words), scratch, will_train=False)
        job = local.make_job(planned, scratch)
        try:
            local.execute(job, planned, lambda _: None)
        except RunError as failure:
            return job.run, jobs, failure
        return job.run, jobs, None

    return run


def outcomes(run):
    return [attempt.get("failure") or attempt["state"] for attempt in run.record()["attempts"]]


def test_retries_are_bounded_and_a_new_checkpoint_starts_the_count_again(attempts):
    scripts = [DROP, f"save(3); {DROP}", "os.abort()", FINISH]
    run, jobs, failure = attempts(scripts, "supervisor.max_retries=1")
    assert [job.start_step for job in jobs] == [0, 0, 3]
    assert "Aborted" in str(failure) and "gave up after 2 attempts" in str(failure)
    assert outcomes(run) == ["infrastructure"] * 3 and not run.adapter.exists()


@pytest.mark.parametrize(
    "script, kind",
    [
        ("raise RunError('the reward broke', 'user_code')", "user_code"),
        ("raise RunError('vLLM holds adapter 1 instead of 2.')", "guard"),
        ("{}['key']", "unknown"),
    ],
)
def test_what_would_fail_again_is_not_retried(attempts, script, kind):
    run, _, failure = attempts([script, FINISH])
    assert outcomes(run) == [kind] == [failure.kind] == [run.record()["failure"]]


@pytest.mark.skipif(sys.platform != "linux", reason="It needs /dev/full")
def test_a_child_that_can_write_nothing_still_reports_a_full_disk(attempts):
    run, _, failure = attempts(["events.path = Path('/dev/full'); events.phase('training')"])
    assert outcomes(run) == ["disk_full"] and "Free some space" in str(failure)


def test_a_frozen_child_is_dumped_ended_and_replaced(attempts, monkeypatch):
    monkeypatch.setattr("flash.supervision.watchdog.cache_folders", set)
    freeze = "def engine(): save(4); os.kill(os.getpid(), signal.SIGSTOP); time.sleep(99)\nengine()"
    run, jobs, _ = attempts([freeze, FINISH], "supervisor.stall_seconds=2")
    assert outcomes(run) == ["hang", "succeeded"] and jobs[1].start_step == 4
    stacks = (run.path / "logs" / "stacks-1.txt").read_text()
    assert "stopped" in stacks and "in engine" in stacks
    assert "Trying again from step 4" in run.log_file.read_text()


def test_an_error_that_left_the_child_waiting_is_the_cause_of_its_hang(attempts, monkeypatch):
    monkeypatch.setattr("flash.supervision.watchdog.cache_folders", set)
    waits = "events.error('vLLM: CUDA out of memory'); time.sleep(99)"
    run, _, _ = attempts([waits, FINISH], "supervisor.stall_seconds=2")
    assert outcomes(run) == ["out_of_memory", "succeeded"]


def test_each_lack_of_memory_gives_up_more(attempts):
    run, jobs, failure = attempts([NO_MEMORY, NO_MEMORY, FINISH])
    sizes = [(job.plan["micro_batch_tokens"], job.plan["max_num_seqs"]) for job in jobs]
    assert failure is None and sizes == [(512, 16), (256, 16), (128, 8)]
    assert outcomes(run) == ["out_of_memory", "out_of_memory", "succeeded"]


def test_a_lack_of_memory_with_nothing_left_to_give_up_says_so(attempts):
    least = ["max_num_seqs=1", "micro_batch_tokens=42", "gradient_checkpointing=true"]
    _, jobs, failure = attempts([NO_MEMORY] * 4, *(f"engine.{pin}" for pin in least))
    assert len(jobs) == 2 and "No more cautious plan fits" in str(failure)


def test_a_cancel_ends_the_pause_before_a_retry(attempts, monkeypatch):
    monkeypatch.setattr(
        local.RunDirectory, "fail_attempt", lambda run, *_: run.stop_file.touch(), raising=True
    )
    with pytest.raises(KeyboardInterrupt):
        attempts([DROP, FINISH], "supervisor.retry_seconds=600", "output=o")


def named(name, text, cause=None):
    error = type(name, (Exception,), {})(text)
    error.cause = cause
    return error


@pytest.mark.parametrize(
    "error, kind",
    [
        (named("OutOfMemoryError", "Tried to allocate 2 GiB"), "out_of_memory"),
        (named("AcceleratorError", "CUDA error: out of memory"), "out_of_memory"),
        (RuntimeError("frame\n" * 99 + "CUBLAS_STATUS_ALLOC_FAILED"), "out_of_memory"),
        (ValueError("Free memory is less than desired GPU memory utilization"), "out_of_memory"),
        (named("RayTaskError", "", MemoryError()), "out_of_memory"),
        (named("ActorDiedError", "The actor died unexpectedly"), "infrastructure"),
        (named("RayTaskError", "", named("EngineDeadError", "")), "infrastructure"),
        (named("DistBackendError", "a collective timed out"), "infrastructure"),
        (OSError(errno.ENOSPC, "kein Platz"), "disk_full"),
        (named("SafetensorError", "I/O error: No space left on device"), "disk_full"),
        (named("ActorDiedError", "", InputError("a key")), "bad_config"),
        (pickle.loads(pickle.dumps(RunError("judge: out of memory", "user_code"))), "user_code"),
        (ValueError("max_tokens"), "unknown"),
    ],
)
def test_errors_are_sorted(error, kind):
    assert classify(error) == kind


def test_the_cause_outranks_its_echoes(tmp_path):
    def diagnosed(*messages):
        errors = [{"message": message, "explained": False} for message in messages]
        failure = diagnose(errors, 1, tmp_path)
        return failure.kind, str(failure)

    lack = "vLLM: CUDA out of memory"
    assert diagnosed("EngineDeadError: ", lack) == ("out_of_memory", lack)
    assert diagnosed("vLLM: odd", "EngineDeadError: ") == ("infrastructure", "vLLM: odd")


def test_a_sigkill_is_a_lack_of_memory_unless_the_kernel_denies_it(tmp_path):
    failure = diagnose([], -9, tmp_path)
    assert failure.kind == "out_of_memory" and lacks_host_memory(failure)
    assert diagnose([], -9, tmp_path, host_had_memory=True).kind == "infrastructure"
