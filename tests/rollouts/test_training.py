import pytest

from flash.runs.jsonl import Follower
from tests import tiny
from tests.conftest import train_here
from tests.rollouts.test_ahead import SLOW, TWO_TURNS

HEADER = "from flash import Environment\n"


@pytest.fixture
def two_turns(project):
    (project / "environment.py").write_text(SLOW.replace("0.5", "0"))


@pytest.mark.parametrize("loss", ["reverse_kl", "forward_kl"])
def test_a_student_agrees_with_itself_on_every_turn(make_job, tiny_model, two_turns, loss):
    settings = (f"teacher.model={tiny_model}", f"opd.loss={loss}", "train.steps=1")

    job = make_job(*TWO_TURNS, *settings, algorithm="opd")
    (line,) = train_here(job)

    assert line["turns"] == 2 and line["teacher_coverage"] > 0.9 and line["rollout_kl"] < 1e-6
    assert line["teacher_kl"] == pytest.approx(0, abs=1e-4)
    assert job.run.metrics()[0]["eval_teacher_kl"] == pytest.approx(0, abs=1e-4)


def test_a_teacher_with_another_tokenizer_scores_each_turn(make_job, project, two_turns):
    teacher = tiny.save_model(project / "teacher", seed=1)
    tiny.save_tokenizer(teacher, reverse=True)

    job = make_job(*TWO_TURNS, f"teacher.model={teacher}", "train.steps=1", algorithm="opd")
    (line,) = train_here(job)

    assert line["turns"] == 2 and line["teacher_kl"] > 0 and line["teacher_missed"] == 0


def test_episodes_are_trained_stored_shown_and_evaluated(flash, project, two_turns):
    assert flash("train", "grpo", *TWO_TURNS, "output=run").code == 0

    sample = Follower(project / "run/samples.jsonl").read()[-1]
    assert [turn["role"] for turn in sample["turns"]] == ["assistant", "user", "assistant"]
    assert "More" in flash("runs", "samples", "run").out
    assert flash("eval", "run").code == 0


def test_check_plays_episodes_and_judges_their_rewards(flash, project, two_turns):
    varied = flash("check", "grpo", *TWO_TURNS)
    (project / "environment.py").write_text("def reward(completion): return completion == 'no'")
    flat = flash("check", "grpo")

    assert "trained |" in varied.out and "        | More" in varied.out
    assert "Rewards differ within 4 of 4 groups" in varied.out
    assert "no group of these 16" in flat.err and flat.code == 0
    assert "no group" not in flash("check", "grpo", "--episodes", "0").err


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        ("class A(Environment):\n  def reply(self): pass", (), "has no score()"),
        ("class A(Environment):\n  def score(self, anser): pass", (), "Did you mean 'answer'?"),
        ("class A(Environment):\n  def __init__(self, answer): pass", (), "in start() instead"),
        ("class A(Environment): pass\nclass B(Environment): pass", (), "environments: A, B"),
        ("class A(dict): pass", ("environment=environment.py:A",), "not an Environment"),
        ("class A(Environment): pass\n1 / 0", (), "environment.py:3"),
        ("def reward(): pass", ("tools.functions=absent.py",), "does not exist"),
        ("def reward(): pass", ("tools.mcp=absent-program --flag",), "gave no tools"),
        ("def reward(): pass", ("tools.functions=[environment.py,environment.py]",), "Two tools"),
        (
            "def reward(completion: str): pass",
            ("tools.functions=environment.py", "rollout.max_prompt_tokens=60"),
            "with its tools. Raise rollout.max_prompt_tokens",
        ),
    ],
)
def test_a_faulty_environment_is_refused_before_training(flash, project, source, settings, words):
    (project / "environment.py").write_text(HEADER + source)

    result = flash("train", "grpo", "--dry-run", *settings)

    assert result.code == 2 and words in result.err and "Traceback" not in result.err


@pytest.mark.parametrize("template", ["multi-turn", "tools"])
def test_a_template_plays_without_a_warning_about_its_rows(flash, project, tiny_model, template):
    assert flash("init", "task", "--template", template).code == 0
    settings = (f"model={tiny_model}", "lora.init_from=null", "rollout.max_prompt_tokens=400")

    result = flash("check", "grpo", "task/flash.yaml", *settings, "--episodes", "2")

    assert result.code == 0 and "trained |" in result.out
    assert "duplicate" not in result.err and "also in train" not in result.err


def test_another_librarys_environment_class_leaves_a_reward_as_it_is(make_job, project):
    source = "from jinja2 import Environment\nclass Mine(Environment): pass\ndef reward(): return 1"
    (project / "environment.py").write_text(source)

    assert make_job().plan["max_model_len"] < 512
