"""Whole runs on the embedded backend."""

import json
import signal
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from flash.config.load import load_config
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Follower
from tests import tiny
from tests.conftest import write_project

COMMAND = [sys.executable, "-m", "flash", "train", "grpo"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("trained")
    write_project(folder, tiny_model)
    words = [
        "rollout.group_size=8",
        "eval.temperature=0",
        "train.steps=24",
        "train.save_every=10",
        "train.eval_every=12",
        "output=runs/first",
    ]
    result = subprocess.run([*COMMAND, *words], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return RunDirectory(folder / "runs" / "first"), result.stdout


def test_held_out_reward_rises_and_both_ends_are_printed(trained):
    run, printed = trained
    held_out = {
        line["step"]: line["eval_reward"] for line in run.metrics() if "eval_reward" in line
    }
    assert list(held_out) == [0, 12, 24]
    assert held_out[24] > held_out[0] + 0.4
    assert f"Held-out reward: {held_out[0]:.3f} before, {held_out[24]:.3f} after" in printed
    assert "step 24/24" in printed and "\x1b" not in printed and "\r" not in printed


def test_the_run_directory(trained):
    run, _ = trained
    record = json.loads(run.record_file.read_text())
    assert (record["format"], record["state"]) == (1, "succeeded")
    assert record["versions"]["torch"] and len(record["attempts"]) == 1
    steps = [line for line in run.metrics() if "loss" in line]
    assert [line["step"] for line in steps] == list(range(1, 25))
    assert all(line["step_seconds"] > 0 and line["reward/length"] > 0 for line in steps)
    assert all(line["rollout_kl"] < 1e-6 for line in steps if line["grad_norm"])
    samples = [s for s in Follower(run.samples_file).read() if s["split"] == "train"]
    assert len(samples) == 24 * 32
    assert len({sample["row"] for sample in samples if sample["step"] <= 6}) == 24
    assert run.checkpoint_steps() == [10, 20, 24]
    saved = [key for file in run.checkpoint(10).glob("*.safetensors") for key in load_file(file)]
    assert all("lora_" in key for key in saved) and any(key.endswith("exp_avg") for key in saved)
    again = load_config("grpo", run.path / "config.yaml", ["grpo.variant=dr_grpo"]).config
    assert (again.train.steps, again.grpo.aggregation) == (24, "constant")


def test_the_adapter_loads_in_peft_and_changes_the_output(trained, tiny_model):
    tokens, base = torch.tensor([[5, 6, 7]]), AutoModelForCausalLM.from_pretrained(tiny_model)
    before = base(tokens).logits
    adapted = peft.PeftModel.from_pretrained(base, trained[0].adapter)
    assert (adapted(tokens).logits - before).abs().max() > 0.1
    assert adapted.peft_config["default"].lora_alpha == 32


def test_runs_list_and_show(trained, flash, monkeypatch):
    monkeypatch.chdir(trained[0].path.parents[1])
    (listed,) = flash("runs", "list", "--json").json
    assert listed == flash("runs", "show", "first/step-10", "--json").json
    assert (listed["state"], listed["step"], listed["checkpoints"]) == (
        "succeeded",
        24,
        [10, 20, 24],
    )
    assert "24/24" in flash("runs", "list").out
    assert "runs/first/adapter" in flash("runs", "show").out


def test_runs_samples(trained, flash):
    path = trained[0].path
    last = flash("runs", "samples", path, "--json").json
    assert [(s["step"], s["split"]) for s in last] == [(24, "train")] * 32 + [(24, "eval")] * 16
    early = flash("runs", "samples", path, "--step", 3, "--split", "train", "--json").json
    assert len(early) == 32 and {sample["step"] for sample in early} == {3}
    shown = flash("runs", "samples", path / "step-10").out
    assert "Step 10, train" in shown and "8 of 32" in shown and "reward" in shown
    assert "no completions whose reward failed" in flash("runs", "samples", path, "--errors").out
    assert flash("runs", "samples", path, "--split", "test").code == 2


def test_a_warm_start_continues_the_adapter_and_is_its_own_kl_reference(trained, project, flash):
    start = f"lora.init_from={trained[0].path}/step-20"
    result = flash(
        "train", "grpo", start, "grpo.kl_coef=0.1", "train.learning_rate=1e-3", "output=o"
    )
    assert result.code == 0, result.err
    first, second = (line for line in RunDirectory(project / "o").metrics() if "loss" in line)
    assert first["kl"] < 1e-9 < second["kl"]
    earlier = load_file(trained[0].checkpoint(20) / "adapter_model.safetensors")
    later = load_file(project / "o" / "adapter" / "adapter_model.safetensors")
    torch.testing.assert_close(later, earlier, atol=2.1e-3, rtol=0)


def test_a_warm_start_that_does_not_fit_is_refused(trained, project, flash):
    start = f"lora.init_from={trained[0].path}"
    other = tiny.save_model(project / "other", hidden_size=16)
    assert "Remove lora.rank" in flash("plan", "grpo", start, "lora.rank=8").err
    assert "does not fit this model" in flash("plan", "grpo", start, f"model={other}").err


@pytest.mark.parametrize(
    "body, cause", [("return 1", "learnt nothing"), ("return 1 / 0", "ZeroDivisionError")]
)
def test_a_useless_reward_fails_the_run_and_leaves_no_adapter(project, flash, body, cause):
    (project / "environment.py").write_text(f"def reward(completion):\n    {body}")
    result = flash("train", "grpo", "output=o")
    assert result.code == 1 and cause in result.err and "train.log" in result.err
    assert flash("runs", "show", "o", "--json").json["state"] == "failed"
    assert not (project / "o" / "adapter").exists()


def test_held_out_rows_that_were_not_scored_are_counted_aloud(project, flash, backend_here):
    source = (
        "def reward(completion, answer):\n    return len(completion) if int(answer) < 27 else None"
    )
    (project / "environment.py").write_text(source)
    assert "at step 2, 3 of 16 rows were scored" in flash("train", "grpo").out


def test_ctrl_c_cancels_the_run(project):
    command = [*COMMAND, "train.steps=100000", "output=o"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step"))
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 130
    run = RunDirectory(project / "o")
    assert run.record()["state"] == "cancelled"
    assert run.checkpoint_steps()[-1] >= 1
    assert not (project / "o" / "adapter").exists()
