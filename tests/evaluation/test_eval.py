import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import flash as api
from flash.evaluation import evaluate
from flash.hardware.facts import Machine
from flash.hardware.gpus import find_gpu
from tests import tiny
from tests.finished_run import asked, greedy

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
here = pytest.mark.usefixtures("children_here")


def texts(result, side):
    by_row = sorted(result["examples"], key=lambda row: row["row"])
    return [sample["completion"] for row in by_row for sample in row[side]]


def assert_sides_are_the_base_and_the_adapter(result, model, run):
    row = result["examples"][0]
    for side, adapter in (("baseline", None), ("adapter", run.adapter)):
        assert row[side][0]["completion"] == greedy(model, adapter, asked(row["prompt"]))
    assert texts(result, "baseline") != texts(result, "adapter")


@here
def test_it_scores_the_base_and_the_adapter_with_the_runs_own_reward(run, flash, tiny_model):
    run = api.Run(run.path.rename("letters"))  # This project is now a copy of the run's.
    Path("environment.py").write_text("def reward(completion):\n    return 100")
    assert run.evaluate({"environment": "environment.py"}, quiet=True).adapter.mean == 100
    kept = flash("eval", "letters", "eval.temperature=0", "--json")
    assert "environment.py. Flash goes on with the run's copy" in kept.err
    result = kept.json
    assert_sides_are_the_base_and_the_adapter(result, tiny_model, run)
    assert (result["rows"], result["verdict"], result["step"]) == (16, "better", 8)
    changes = [row["difference"] for row in result["examples"]]
    assert changes == sorted(changes, reverse=True)
    assert result["difference"] == pytest.approx(
        result["adapter"]["mean"] - result["baseline"]["mean"]
    )


@here
def test_both_sides_get_the_same_seeds_so_an_adapter_against_itself_is_within_noise(run, flash):
    words = ("eval", "runs/letters/adapter", "--against", "letters/step-8", "--samples", 3)
    result = flash(*words, "--json", "--pass-mark", 0.25).json
    assert texts(result, "baseline") == texts(result, "adapter")
    assert len(set(texts(result, "adapter"))) > 16
    passes = result["adapter"]["pass_at_k"]
    assert list(passes) == ["1", "2", "3"] and passes["1"] < passes["3"]
    assert "Within noise" in flash(*words).out
    assert texts(flash(*words, "--json", "train.seed=1").json, "adapter") != texts(
        result, "adapter"
    )


@here
def test_a_checkpoint_on_another_file_with_a_reward_that_fails_at_times(run, flash, project):
    rows = [{"prompt": f"\x1b[2J[/red] {n}", "answer": n} for n in range(8)]
    tiny.write_rows(project / "other.jsonl", rows)
    (project / "other.py").write_text(
        "def reward(completion, answer):\n    return sum(map(str.isalpha, completion)) / answer"
    )
    words = ("--data", "other.jsonl", "environment=other.py")
    shown = flash("eval", "runs/letters/checkpoints/step-4", *words)
    assert shown.code == 0 and "at step 4" in shown.out and "7 rows of other.jsonl" in shown.out
    assert "ZeroDivisionError" in shown.err and "Left out 1 row" in shown.err
    assert "\\x1b[2J[/red]" in shown.out and "\x1b" not in shown.out


@here
def test_sft_is_scored_on_the_rows_that_it_held_out(project, flash):
    # SFT drops the rows without an answer. As prompts they count, and would shift the share.
    rows = [{"prompt": f"Say {n}", "answer": "abcdefgh" * (n < 30)} for n in range(60)]
    tiny.write_rows(project / "train.jsonl", rows)
    values = {"data.eval": None, "data.eval_fraction": 0.3, "environment": None}
    run = api.train("sft", None, values | {"train.steps": 4}, quiet=True)
    by_loss = run.evaluate(quiet=True)
    before, after = (line["eval_loss"] for line in run.metrics("eval"))
    assert (by_loss.measure, by_loss.verdict, by_loss.rows) == ("loss", "better", 9)
    assert (by_loss.baseline.mean, by_loss.adapter.mean) == pytest.approx((before, after))
    by_reward = run.evaluate({"environment": "environment.py"}, quiet=True)
    assert {row["row"] for row in by_reward.examples} == {row["row"] for row in by_loss.examples}

    tiny.write_rows(project / "train.jsonl", rows[1:])
    assert "data.train has changed" in flash("eval", "--json").err


@here
def test_a_task_that_makes_its_own_rows_is_scored_on_the_held_out_ones(project, flash):
    task = {"use": "reasoning-gym:chain_sum", "rows": 8, "eval_rows": 6}
    run = api.train("sft", None, {"environment": task, "data": None}, quiet=True)
    result = run.evaluate(measure="loss", quiet=True)
    assert result.rows == 6
    assert result.baseline.mean == pytest.approx(run.metrics("eval")[0]["eval_loss"], rel=0.1)


ECHO = """
import flash

class Echo(flash.Environment):
    def reply(self):
        return "again"

    def score(self, messages):
        return sum(m["content"].count("F") for m in messages if m["role"] == "assistant")
"""


@here
def test_episodes_are_played_on_both_sides(run, project):
    (project / "echo.py").write_text(ECHO)
    limits = {"max_turns": 2, "max_turn_tokens": 3, "max_completion_tokens": 64}
    result = run.evaluate({"environment": "echo.py", "rollout": limits, "eval.temperature": 0})
    (episode,) = result.examples[0]["adapter"]
    assert [turn["content"] for turn in episode["turns"]][:3] == ["FFF", "again", "FFF"]
    assert (result.adapter.mean, result.verdict) == (6, "better")


@here
def test_a_warm_start_is_compared_with_the_base_or_with_its_start(run):
    start = run.evaluate(against="start", quiet=True)
    taught = api.Run(Path(run.config["lora.init_from"]).parent)
    assert (
        start.json["against"] == "start"
        and start.json["adapter"] == run.evaluate(quiet=True).json["adapter"]
    )
    assert texts(start.json, "baseline") == texts(run.evaluate(against=taught).json, "baseline")


@here
def test_distillation_is_scored_by_the_teacher(project, tiny_model):
    teacher = tiny.save_model(project / "teacher", seed=1)
    run = api.train("opd", None, {"teacher.model": teacher, "environment": None}, quiet=True)
    result = run.evaluate(samples=2, quiet=True)
    assert result.measure == "teacher_kl"
    assert result.baseline.mean == pytest.approx(run.metrics("eval")[0]["eval_teacher_kl"], rel=0.5)
    # From a teacher that is the base model itself, the base does not differ at all.
    itself = run.evaluate({"teacher.model": tiny_model}, quiet=True)
    assert itself.baseline.mean == pytest.approx(0, abs=1e-4) and itself.adapter.mean > 1e-3


@here
def test_a_run_of_the_first_release_whose_files_have_moved(project, flash, tiny_model):
    shutil.copytree(FORMAT_1, project / "runs")
    assert "add model=FOLDER" in flash("eval", "finished").err
    assert "such as killed/step-2" in flash("eval", "killed").err
    moved = (f"model={tiny_model}", "data.eval=test.jsonl", "environment=environment.py")
    assert flash("eval", "killed/step-2", *moved, "--json").json["rows"] == 4
    assert flash("export", "finished", moved[0], "--to", "out", "--json").json["step"] == 4


@pytest.mark.parametrize(
    "words, message",
    [
        (["--data", "tset.jsonl"], "'data.eval' names"),
        (["data.eval=null"], "--data FILE"),
        (["data.eval_seed=1"], "rows that the run trained on"),
        (["train.steps=3"], "no effect"),
        (["eval.temprature=1"], "Did you mean 'temperature'?"),
        (["--samples", 2, "eval.temperature=0"], "at least 0.01"),
        (["--samples", 2, "--measure", "loss"], "samples nothing"),
        (["--measure", "rewrd"], "Did you mean 'reward'?"),
        (["--measure", "teacher_kl"], "no teacher"),
        (["--against", "absent"], "no run 'absent'"),
        (["--against", FORMAT_1 / "finished"], "differ in base model, rank"),
    ],
)
def test_refusals(run, flash, words, message):
    result = flash("eval", "letters", *words)
    assert result.code == 2 and message in result.err


ON_CPU = """
import runpy, sys
from flash.evaluation.child import work
from flash.backends.verl.child import __main__ as training
training.work = work
training.await_job(sys.argv[1], [])
runpy.run_module("tests.verl_on_cpu", run_name="__main__")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="verl runs on Linux")
def test_on_verl_the_engine_is_given_each_side_in_turn(run, flash, tiny_model, monkeypatch):
    """The real child and verl's worker, with a stand-in for vLLM."""
    monkeypatch.setenv("CC", "true")
    own_launch = evaluate._launch

    def launch(*arguments):
        real = own_launch(*arguments)
        environment = real.environment | {
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "VERL_USE_EXTERNAL_MODULES": "tests.verl_on_cpu.platform",
            "CUDA_VISIBLE_DEVICES": "0",
        }
        return replace(
            real,
            command=[sys.executable, "-c", ON_CPU, *real.command[-2:]],
            environment=environment,
        )

    monkeypatch.setattr(evaluate, "_launch", launch)
    monkeypatch.setattr("flash.launch.planning.this_machine", lambda *_: Machine(find_gpu("h100")))
    monkeypatch.setattr("flash.launch.planning.find_spec", bool)
    pins = ("engine.agent_loop_workers=1", "eval.max_rows=8", "eval.temperature=0")
    result = flash("eval", *pins, "--json").json
    row = result["examples"][0]
    assert (result["engine"], result["verdict"]) == ("vllm", "better")
    base = greedy(tiny_model, None, asked(row["prompt"]))
    # The engine's weights are bfloat16, so only the likeliest start is sure to be the same.
    assert row["baseline"][0]["completion"][0] == base[0]


def test_a_child_that_fails_leaves_its_log_with_the_run(run, flash, monkeypatch):
    dying = [sys.executable, "-c", "print('last words'); raise SystemExit(3)"]
    monkeypatch.setattr(evaluate, "python_module", lambda _: dying)
    result = flash("eval")
    assert result.code == 1 and "The evaluation failed" in result.err
    assert "last words" in (run.path / "logs" / "evaluation" / "output.log").read_text()
    assert not (run.path / "evaluations.jsonl").exists()
