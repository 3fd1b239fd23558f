"""Resuming and extending runs, with the real backend in this process."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from flash.algorithms.grpo import Grpo
from flash.algorithms.sft import Sft
from flash.backends.embedded.backend import EmbeddedBackend
from flash.runs.directory import RunDirectory
from tests import tiny
from tests.conftest import untimed

pytestmark = pytest.mark.usefixtures("backend_here")
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def train(flash, project):
    def run(name, *words, algorithm="sft", code=0):
        own = ["train.batch_size=8", "train.schedule=constant"] * (algorithm == "sft")
        result = flash("train", algorithm, f"output=runs/{name}", *own, *words)
        assert result.code == code, result.err
        return RunDirectory(project / "runs" / name)

    return run


@pytest.fixture
def during(monkeypatch):
    """Does something once, as a step begins."""

    def arrange(step, action, algorithm=Sft):
        original, pending = algorithm.step, [action]

        def patched(self, number, rate):
            if number == step and pending:
                pending.pop()()
            return original(self, number, rate)

        monkeypatch.setattr(algorithm, "step", patched)

    return arrange


def files_of(run):
    paths = (path for path in run.path.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}


def test_a_stop_saves_its_step_and_the_resume_is_exact(train, flash, during, project):
    words = ("train.steps=7", "train.eval_every=3")
    unbroken = train("unbroken", *words)
    during(3, (project / "runs" / "stopped" / ".stop").touch)  # The last step of an epoch.
    stopped = train("stopped", *words, code=130)
    assert stopped.checkpoint_steps() == [3] and not stopped.adapter.exists()

    resumed = flash("runs", "resume", "stopped", "--json")

    assert resumed.json["state"] == "succeeded" and "from step 3" in resumed.err
    assert untimed(stopped) == untimed(unbroken)


def test_an_extended_run_equals_a_longer_one_and_keeps_its_first_adapter(train, flash):
    longer, short = train("longer", "train.steps=6"), train("short", "train.steps=3")
    before = files_of(short)
    again = flash("runs", "resume", "short")
    assert again.code == 0 and "already finished" in again.out and files_of(short) == before

    assert flash("runs", "resume", "short", "train.epochs=2").code == 0

    assert untimed(short)[2] == untimed(longer)[2]
    assert (short.path / "adapter-step-3" / WEIGHTS).read_bytes() == before[short.adapter / WEIGHTS]
    assert flash("runs", "show", "short", "--json").json["steps"] == 6
    assert "already finished" in flash("runs", "resume", "short").out
    assert "past the 4" in flash("runs", "resume", "short", "train.steps=4").err


def test_the_kl_reference_stays_the_start_even_if_that_has_gone(train, flash):
    first = train("first")
    words = ("lora.init_from=first", "grpo.kl_coef=0.5", "train.eval_every=2")
    longer = train("longer", *words, "train.steps=4", algorithm="grpo")
    short = train("short", *words, "train.steps=2", algorithm="grpo")
    shutil.rmtree(first.path)
    moved = RunDirectory(short.path.rename(short.path.with_name("a=b ${c}")))

    assert flash("runs", "resume", moved.path, "train.steps=4").code == 0

    # Each sample records the run's length at its time.
    metrics, samples, weights = untimed(moved)
    samples = samples.replace('"max_steps": 2', '"max_steps": 4')
    assert (metrics, samples, weights) == untimed(longer)
    assert next(line for line in moved.metrics() if line["step"] == 3)["kl"] > 1e-4


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "name, harm",
    [
        (WEIGHTS, flip_a_bit),
        ("optimizer.safetensors", Path.unlink),
        ("state.json", lambda path: path.write_text("")),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, flash, name, harm):
    words = ("train.save_every=2", "train.eval_every=2")
    unbroken, run = train("a", *words, "train.steps=6"), train("b", *words, "train.steps=4")
    harm(run.checkpoint(4) / name)
    assert "is damaged" in flash("runs", "resume", "b/step-4", "train.steps=6").err

    resumed = flash("runs", "resume", "b", "train.steps=6")

    assert "from step 2" in resumed.out and f"step-4 is damaged: {name}" in resumed.err
    assert untimed(run) == untimed(unbroken)


def test_a_named_checkpoint_is_gone_on_from(train, flash):
    run = train("a", "train.steps=4", "train.save_every=2")
    before = untimed(run)
    assert "It has: step-2, step-4" in flash("runs", "resume", "a/step-3").err
    assert "from step 2" in flash("runs", "resume", "a/step-2").out
    assert untimed(run) == before and (run.path / "checkpoints" / "step-4.abandoned").is_dir()


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_what_would_make_it_another_run_is_named_and_changes_nothing(train, flash, project):
    run = train("a")
    before, rows = files_of(run), (project / "train.jsonl").read_text().splitlines(keepends=True)
    (project / "edited.jsonl").write_text("".join(rows).replace('"7"', '"8"'))
    (project / "shuffled.jsonl").write_text("".join(reversed(rows)))
    (project / "fewer.jsonl").write_text("".join(rows[1:]))
    tiny.save_model(project / "other", seed=1)
    for word, message in {
        "lora.rank=8": "command line: lora.rank is 8, but the run was started with 4",
        "lora.init_from=a": "was started with null",
        "train.seed=1": "lora.init_from=",
        "data.train=edited.jsonl": "edited.jsonl) has changed since the run started",
        "data.train=shuffled.jsonl": "their order",
        "data.train=fewer.jsonl": "it had 24 usable rows, and now has 23",
        "data.eval=null": "data.eval (unset) has changed",
        "model=other": "is not the model that the run was started with",
        "output=elsewhere": "cannot set output",
        "train.stpes=1": "Did you mean 'steps'",
    }.items():
        refused = flash("runs", "resume", "a", "train.steps=4", word)
        assert refused.code == 2 and message in refused.err
    assert files_of(run) == before
    edit(run.config_file, "batch_size: 8", "batch_size: 4")
    assert "train.batch_size is 4" in flash("runs", "resume", "a", "train.steps=4").err


def test_moved_data_and_a_mended_reward_are_accepted(train, flash, project):
    (project / "environment.py").write_text("def reward(completion):\n    return mistake")
    run = train("a", algorithm="grpo", code=1)
    assert (run.record()["failure"], len(run.record()["attempts"])) == ("user_code", 1)
    edit(project / "environment.py", "mistake", "len(completion)")
    (project / "train.jsonl").rename("moved.jsonl")
    assert "does not exist" in flash("runs", "resume").err

    resumed = flash("runs", "resume", "data.train=moved.jsonl", "--update-code")

    assert resumed.code == 0 and "The reward has changed" in resumed.err
    assert not any(sample["error"] for sample in flash("runs", "samples", "--json").json)


def test_a_secret_in_the_config_is_asked_for_again(train, flash):
    prompt = "data.system_prompt=See https://me:swordfish@host/x"
    run = train("a", prompt)
    assert "Give it again" in flash("runs", "resume", "a", "train.steps=3").err
    assert flash("runs", "resume", "a", "train.steps=3", prompt).code == 0
    assert not any(b"swordfish" in content for content in files_of(run).values())


def test_a_run_has_one_owner(train, flash):
    run = train("a")
    with run.own():
        refused = flash("runs", "resume", "a", "train.steps=4")
    assert refused.code == 2 and "one owner" in refused.err


def test_a_full_disk_loses_no_checkpoint(train, flash, monkeypatch, during):
    def fill(_, folder):
        (folder / WEIGHTS).write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    words = ("train.steps=5", "train.save_every=2", "train.keep_checkpoints=1")
    unbroken = train("unbroken", *words)
    with monkeypatch.context() as disk:
        during(3, lambda: disk.setattr(EmbeddedBackend, "save", fill))
        run = train("full", *words, code=1)
    assert (run.record()["failure"], len(run.record()["attempts"])) == ("disk_full", 1)
    assert os.listdir(run.path / "checkpoints") == ["step-2"]  # noqa: PTH208
    assert flash("runs", "resume", "full").code == 0
    assert untimed(run) == untimed(unbroken)


def test_a_lack_of_memory_changes_the_plan_but_not_what_is_learnt(train, during, flash):
    def lack_memory():
        from flash.errors import RunError
        from flash.runs.failures import classify, describe

        try:
            torch.empty(1 << 60, dtype=torch.uint8)
        except RuntimeError as error:
            raise RunError(describe(error), classify(error)) from None

    words = ("train.steps=5", "train.save_every=2", "supervisor.retry_seconds=0")
    unbroken = train("unbroken", *words)
    during(4, lack_memory)

    run = train("short", *words)

    failed, retried = run.record()["attempts"]
    assert (failed["failure"], retried["from_step"]) == ("out_of_memory", 2)
    assert retried["changes"]["micro_batch_tokens"] == {"from": 512, "to": 256}
    assert "micro_batch_tokens 512 -> 256" in flash("runs", "show", "short").out
    ours, theirs = (load_file(each.adapter / WEIGHTS) for each in (run, unbroken))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert flash("runs", "resume", "short", "train.steps=6").code == 0
    plan = json.loads((run.path / "plan.json").read_text())
    assert plan["settings"]["micro_batch_tokens"]["value"] == 256


def scripted_losses(monkeypatch, losses):
    monkeypatch.setattr(Sft, "evaluate", lambda _, step: {"loss": losses[step]})


@pytest.mark.parametrize("keep, kept", [(2, [3, 8, 9]), (0, [2, 3, 4, 6, 8, 9])])
def test_the_newest_checkpoints_and_the_best_are_kept(train, monkeypatch, keep, kept):
    scripted_losses(monkeypatch, [9, 8, 7, 1, 5, 5, 5, 5, 5, 5])
    words = ("train.steps=9", "train.save_every=2", "train.eval_every=1")
    assert train("a", *words, f"train.keep_checkpoints={keep}").checkpoint_steps() == kept


def test_early_stopping_hands_back_the_best_step(train, flash, monkeypatch):
    scripted_losses(monkeypatch, [9, 8, 3, 4, 5, 2, 2])
    run = train("a", "train.steps=6", "train.eval_every=1", "train.early_stop_patience=2")
    assert (run.adapter / WEIGHTS).read_bytes() == (run.checkpoint(2) / WEIGHTS).read_bytes()
    shown = flash("runs", "show").out
    assert "Stopped at step 4 of 6" in shown and "9.000 before, 3.000 after" in shown
    assert "early_stop_patience=null" in flash("runs", "resume").out
    assert flash("runs", "resume", "train.early_stop_patience=3").code == 0
    assert (run.record()["adapter_step"], run.record()["stopped_by"]) == (6, None)


def test_early_stopping_fails_a_run_that_never_beat_its_start(train, flash, monkeypatch):
    scripted_losses(monkeypatch, [1, 2, 1])
    run = train("a", "train.steps=6", "train.eval_every=1", "train.early_stop_patience=2", code=1)
    assert "learnt nothing" in run.record()["error"] and not run.adapter.exists()
    refused = flash("train", "sft", "train.early_stop_patience=2", "data.eval=null")
    assert refused.code == 2 and "Set data.eval" in refused.err


def test_a_time_limit_ends_with_an_evaluated_adapter_that_can_go_on(train, flash):
    run = train("a", "train.steps=4", "train.max_minutes=1e-6")
    assert [line["step"] for line in run.metrics()] == [0, 1, 1] and run.adapter.is_dir()
    assert "Stopped at step 1 of 4, by train.max_minutes" in flash("runs", "show").out
    assert "step 4/4" in flash("runs", "resume", "train.max_minutes=null").out


def test_the_guards_remember_what_was_learnt_before_a_resume(train, flash, project):
    train("learnt", algorithm="grpo")
    (project / "environment.py").write_text("def reward(completion):\n    return 1")
    flat = train("flat", algorithm="grpo", code=1)
    assert flash("runs", "resume", "learnt", "train.steps=3", "--update-code").code == 0
    assert "learnt nothing" in flash("runs", "resume", "flat").err and not flat.adapter.exists()


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(train, during, monkeypatch):
    clip = torch.nn.utils.clip_grad_norm_

    def poisoned(weights, limit):
        monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", clip)
        weights[0].grad[0] = float("nan")
        return clip(weights, limit)

    during(2, lambda: monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", poisoned), Grpo)
    run = train("a", "train.steps=3", "train.save_every=1", algorithm="grpo")
    for name in (WEIGHTS, "optimizer.safetensors"):
        first, second, third = ((run.checkpoint(n) / name).read_bytes() for n in (1, 2, 3))
        assert first == second != third


@pytest.fixture
def old_runs(project, tiny_model):
    shutil.copytree(FORMAT_1, project / "runs")
    (project / "model").symlink_to(tiny_model)
    for config in project.glob("runs/*/config.yaml"):
        edit(config, "/project", str(project))
    return project / "runs"


def test_format_1_runs_open_whole(old_runs, flash):
    killed, finished = flash("runs", "list", "--json").json
    assert (killed["state"], killed["step"], killed["checkpoints"]) == ("failed", 3, [2])
    assert (finished["state"], finished["checkpoints"]) == ("succeeded", [2, 4])
    assert "5.531 before, 5.139 after" in flash("runs", "show", "finished").out
    assert len(flash("runs", "samples", "killed", "--json").json) == 8
    assert flash("runs", "logs", "killed", "--follow").code == 0
    assert flash("plan", "sft", "lora.init_from=finished", "lora.rank=2").code == 0


def test_format_1_runs_resume(old_runs, flash, project):
    (project / "fewer.jsonl").write_text((project / "test.jsonl").read_text())
    assert "it had 24" in flash("runs", "resume", "killed", "data.train=fewer.jsonl").err
    assert "from step 2" in flash("runs", "resume", "killed").out
    killed, finished = RunDirectory(old_runs / "killed"), RunDirectory(old_runs / "finished")
    assert [line["step"] for line in killed.metrics() if "loss" in line] == [1, 2, 3, 4, 5, 6]

    os.truncate(finished.checkpoint(4) / "optimizer.safetensors", 2000)
    assert "from step 2" in flash("runs", "resume", "finished", "train.steps=10").out

    assert finished.checkpoint_steps() == [2, 4, 6, 8, 10]
    # Steps 3 and 4, done again from the old optimizer state, give what the old release got.
    old = load_file(FORMAT_1 / "finished" / "adapter" / WEIGHTS)
    torch.testing.assert_close(load_file(finished.checkpoint(4) / WEIGHTS), old, atol=1e-4, rtol=0)


def test_a_longer_run_says_that_its_warm_up_grew(train, flash):
    run = train("a", "train.steps=2", "train.warmup_ratio=1", "train.learning_rate=0.004")
    assert flash("runs", "resume", "train.warmup_ratio=0.5").code == 2
    assert "warm-up of 4 steps instead of 2" in flash("runs", "resume", "train.steps=4").err
    rates = [line["learning_rate"] for line in run.metrics() if "loss" in line]
    assert rates == pytest.approx([0.002, 0.004, 0.003, 0.004])


@pytest.mark.parametrize("held_out", ["data.eval_fraction=null", "data.eval_fraction=0.3"])
def test_rows_that_an_earlier_release_misread_only_warn(train, flash, project, held_out):
    rows = [{"prompt": f"Q{n}", "completion": "A", "label": n % 3 > 0} for n in range(12)]
    tiny.write_rows(project / "train.jsonl", rows)
    run = train("a", "train.steps=1", "data.eval=null", held_out, "data.ignore_columns=label")
    words = ("runs", "resume", "train.steps=2", "data.ignore_columns=[]")
    assert "has changed since the run started" in flash(*words).err
    stored = json.loads((run.path / "inputs.json").read_text())
    for key in ("data.ignore_columns", "train.warmup_ratio"):
        del stored["config"][key]
    run.write_json("inputs.json", stored)
    assert "started with null" in flash(*words, "train.warmup_ratio=0.5").err
    resumed = flash(*words)
    assert resumed.code == 0 and "reads some rows of data.train otherwise" in resumed.err


def test_a_corrected_mask_only_warns(train, flash, project):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}] * 2
    rows = [{"messages": turns, "chat_template_kwargs": {"enable_thinking": False}}]
    tiny.write_rows(project / "train.jsonl", rows)
    run = train("a", "train.steps=1", "data.eval=null")
    stored = json.loads((run.path / "inputs.json").read_text())
    stored["data.train"]["rendering"] += 1
    run.write_json("inputs.json", stored)
    resumed = flash("runs", "resume", "train.steps=2")
    told = " ".join(resumed.err.split())
    assert resumed.code == 0 and "has corrected how" in told and "rewrites earlier turns" in told
    last = run.metrics()[-1]
    assert (last["step"], last["rows"], last["tokens"]) == (2, 1, 4)
