import json
import subprocess
import sys

import pytest

from flash import __version__
from flash.cli.worker import _likely_algorithm
from tests import shapes, tiny

WITHOUT_TORCH = """
import sys
from flash.cli.app import main
try:
    main()
finally:
    assert not {"torch", "transformers", "ray", "verl"} & sys.modules.keys()
"""


@pytest.mark.parametrize(
    "words, code, text",
    [
        (["--help"], 0, "train"),
        (["--version"], 0, __version__),
        (["runs", "list"], 0, "no runs"),
        (["runs", "show", "absent"], 2, "no run 'absent'"),
        *(
            (["runs", name, "x"], 2, "no run 'x'")
            for name in ("logs", "samples", "cancel", "resume", "report")
        ),
        (["eval", "x"], 2, "no run 'x'"),
        (["schema"], 0, "group_size"),
        (["gpus"], 0, "RTX 3090"),
        (["train", "grpo", "train.stpes=1"], 2, "Did you mean 'steps'?"),
        (["train", "grpo", "output=."], 2, "never overwrites"),
        (["train", "flash.yaml"], 2, "is not an algorithm"),
    ],
)
def test_quick_commands_and_config_errors_import_no_torch(project, words, code, text):
    command = [sys.executable, "-c", WITHOUT_TORCH, *words]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    assert result.returncode == code and text in result.stdout + result.stderr


def test_init_writes_a_project_that_passes_check_and_never_overwrites(tmp_path, flash, tiny_model):
    folder = tmp_path / "new project"
    assert flash("init", folder).code == 0
    train, held_out = (
        set((folder / n).read_text().splitlines()) for n in ("train.jsonl", "test.jsonl")
    )
    assert train and held_out and not train & held_out
    checked = flash("check", "grpo", folder / "flash.yaml", f"model={tiny_model}")
    assert (checked.code, checked.err) == (0, "")
    assert "<|im_start|>system" in checked.out and "1.000" in checked.out
    (folder / "environment.py").write_text("mine")
    assert flash("init", folder).code == 2
    assert (folder / "environment.py").read_text() == "mine"


def test_check_shows_a_broken_rewards_traceback(project, flash):
    (project / "environment.py").write_text("def reward(completion):\n    return missing")
    result = flash("check", "grpo")
    assert result.code == 2 and "NameError" in result.err and "line 2" in result.err


def test_other_libraries_warnings_and_tracebacks_are_redacted(flash, monkeypatch):
    def leak(_):
        print("retrying https://me:swordfish@host", file=sys.stderr)
        raise OSError("https://host/?token=swordfish")

    monkeypatch.setattr("flash.cli.gpus.show_gpus", leak)
    result = flash("gpus")
    assert result.code == 1 and "OSError" in result.err and "swordfish" not in result.err


def test_users_text_is_printed_as_text(project, flash):
    tiny.write_rows(
        project / "train.jsonl", [{"prompt": f"[/red]:smile:\x1b[2J{n}"} for n in range(4)]
    )
    assert "[/red]:smile:\\x1b[2J" in flash("check", "grpo").out


def test_long_prompts_are_dropped_and_counted(project, flash):
    rows = [{"prompt": "x" * length} for length in (1, 2, 3, 4, 5, 600, 700)]
    tiny.write_rows(project / "train.jsonl", rows)
    planned = flash("plan", "grpo", "--json", "data.eval=null").json
    assert (planned["data"]["rows"], planned["data"]["dropped"]) == (5, 2)
    assert "rollout.max_prompt_tokens=719" in planned["warnings"][0]
    assert planned["settings"]["max_model_len"]["value"] == 24 + 8
    too_few = flash("train", "grpo", "rollout.prompts_per_step=6")
    assert too_few.code == 2 and "rollout.prompts_per_step=5" in too_few.err
    assert not (project / "runs").exists()


def test_the_system_prompt_and_template_arguments_reach_the_prompt(project, flash):
    words = ("data.system_prompt=Be: brief", "data.chat_template_kwargs={enable_thinking: false}")
    shown = flash("check", "grpo", *words).out
    assert "Be: brief<|im_end|>" in shown and "<think></think>" in shown


def test_planning_for_a_gpu_needs_no_weights(project, flash):
    model = shapes.save_config("dense-8b", project / "dense-8b")
    assert "no tokenizer" in flash("plan", "grpo", f"model={model}", "--gpu", "h100").err
    tiny.save_tokenizer(model)
    shown = flash("train", "grpo", f"model={model}", "worker.gpu=h100", "--dry-run")
    assert "actor_rollout_ref.rollout.max_num_seqs=16" in shown.out
    assert "a step submits 16 sequences" in shown.out
    assert not (project / "runs").exists()
    long = "rollout.max_completion_tokens=200000"
    refused = flash("plan", "grpo", f"model={model}", long, "--gpu", "rtx4090", "--json")
    assert (refused.code, refused.out) == (2, "")
    assert "the RTX 4090 has 24 GiB" in refused.err and "These fit" in refused.err


@pytest.mark.parametrize(
    "assignment, message",
    [
        ("lora.targets=[q_prj]", "Did you mean 'q_proj'?"),
        ("lora.targets=lm_head", "not a layer that Flash can adapt"),
        ("rollout.max_completion_tokens=5000", "context of 1,024"),
        ("train.warmup_steps=3", "outlasts"),
        ("worker.gpu=h1000", "Did you mean 'h100'?"),
    ],
)
def test_what_the_model_rules_out_is_refused_with_its_place(project, flash, assignment, message):
    result = flash("plan", "grpo", assignment)
    assert result.code == 2 and result.err.startswith("command line: ") and message in result.err


def test_another_trainers_option_is_answered_with_flashs_key(flash):
    for words, ours in ((["--max_steps", 9], "steps"), (["--learning-rate=1"], "learning_rate")):
        result = flash("train", "sft", *words)
        assert result.code == 2 and f"'train.{ours}'" in result.err


@pytest.mark.parametrize(
    "assignment, warning",
    [
        ("engine.kv_cache_dtype=fp8", "ignores engine.kv_cache_dtype"),
        ("train.batch_size=2", "ignores train.batch_size"),
        ("data.chat_template_kwargs.enable_thinkng=false", "does not use"),
        (r"rollout.stop=\n", "a backslash and an n"),
    ],
)
def test_values_without_effect_are_named(project, flash, assignment, warning):
    assert warning in flash("plan", "grpo", "--json", assignment).json["warnings"][0]


def test_epochs_on_the_command_line_win_over_steps_in_the_file(project, flash):
    assert flash("plan", "grpo", "--json", "train.epochs=1").json["steps"] == 24 // 4


@pytest.mark.parametrize(
    "values, algorithm",
    [
        ("", "sft"),
        ("grpo.kl_coef=0.1", "sft"),
        ("dpo.beta=0.2", "dpo"),
        ("environment=math dpo.beta=0.2", "grpo"),
        ("agent=agent.py:run", "grpo"),
        ("agent.command=./agent", "grpo"),
        ("agent.function=null teacher.model=null", "sft"),
        ("agent=agent.py:run teacher.model=big grpo.kl_coef=0.1", "opd"),
    ],
)
def test_the_worker_loads_for_the_algorithm_that_suits_the_config(
    tmp_path, monkeypatch, values, algorithm
):
    monkeypatch.chdir(tmp_path)
    assert _likely_algorithm(["model=m", "data.train=rows", *values.split()]) == algorithm


def test_doctor_tries_torch_and_names_the_backend(project, flash):
    report = flash("doctor", "--json").json
    details = {finding["topic"]: finding["detail"] for finding in report["findings"]}
    assert report["ready"] and "gradient" in details["torch"] and "embedded" in details["backend"]


@pytest.mark.parametrize("record", [[1], {"format": 1, "state": "failed"}])
def test_a_damaged_run_does_not_hide_the_others(project, flash, record):
    (project / "runs" / "broken").mkdir(parents=True)
    (project / "runs" / "broken" / "run.json").write_text(json.dumps(record))
    assert [run["state"] for run in flash("runs", "list", "--json").json] == ["unreadable"]
    assert "damaged" in flash("runs", "list").out
