import asyncio
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import flash as api

NO_TORCH = """
import sys, flash
assert "flash.api" not in sys.modules
import flash.plan.rules, flash.report.page
run = flash.Run(sys.argv[1])
assert callable(flash.plan) and flash.plan.rules.MIN_SLOTS
print(run.state, len(run.metrics()), run.plan.backend, flash.report(run).name)
assert "torch" not in sys.modules
"""


def test_reading_a_run_needs_no_torch(run):
    printed = subprocess.check_output([sys.executable, "-c", NO_TORCH, run], text=True)
    assert printed == "succeeded 8 embedded report.html\n"


def test_a_plan_is_the_commands(project, flash):
    plan = api.plan("grpo", "flash.yaml", {"rollout": {"group_size": 8}}, gpu="h100")
    expected = flash("plan", "grpo", "rollout.group_size=8", "--gpu", "h100", "--json").json
    assert plan.json == expected and plan.settings["max_num_seqs"].value == 32
    assert "gpu" in inspect.signature(api.plan).parameters


def test_a_run_reads_as_the_commands_print_it(run, flash):
    assert run.summary == flash("runs", "show", "--json").json
    assert run.samples(3, "train") == flash("runs", "samples", "--step", 3, "--json").json
    assert [line["step"] for line in run.metrics("eval")] == [0, 8]
    assert run.checkpoints[4].adapter == run.path / "checkpoints" / "step-4"


def test_training_from_values_alone_inside_an_event_loop(project, tiny_model, children_here, capfd):
    """A notebook's cell runs inside one."""

    async def cell():
        config = {"model": tiny_model, "data": {"train": Path("train.jsonl")}}
        return api.train("sft", config, {"train.steps": 2, "train.batch_size": 4}, quiet=True)

    run = asyncio.run(cell())
    assert (run.state, run.path.parent, run.config["lora.rank"]) == (
        "succeeded",
        project / "runs",
        16,
    )
    assert capfd.readouterr().out == ""
    assert len(run.resume({"train": {"steps": 3}}).metrics()) == 3
    assert "Resuming" in capfd.readouterr().out


@pytest.mark.parametrize(
    "arguments, message",
    [
        (("flash.yaml",), "is not an algorithm"),
        (("grpo", None, {"train.stpes": 1}), "arguments: unknown key 'train.stpes'"),
        (("grpo", None, {"rollout.prompts_per_step": 99}), "24 usable rows"),
    ],
)
def test_refusals_are_raised_and_leave_no_run(project, children_here, arguments, message):
    with pytest.raises(api.InputError, match=message):
        api.train(*arguments)
    assert not list(project.glob("runs/*"))
