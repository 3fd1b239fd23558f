import sys

import pytest

from flash.config.reward_parts import TaskPart
from flash.data import tasks
from flash.data.rows import ReadLog
from flash.environments.reward import Reward, Score
from flash.errors import InputError
from tests.environments.rewards.conftest import example

EVALUATING = [
    *("binary_matrix", "countdown", "intermediate_integration", "n_queens", "puzzle24"),
    *("polynomial_multiplication", "simple_integration", "spiral_matrix", "string_insertion"),
]


def entry(task):
    return tasks.open_task(TaskPart(use=f"reasoning-gym:{task}"), 1)[0]


def test_a_task_alone_gives_a_reward_and_the_same_data_in_every_process(
    project, flash, tiny_model, monkeypatch
):
    (project / "flash.yaml").unlink()
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    # This task draws from a set.
    words = ["environment=reasoning-gym:ransom_note", "environment.ransom_note.rows=20"]
    check = ("check", "grpo", "--episodes", "0", f"model={tiny_model}")
    result = flash(*check, *words, "rollout.max_prompt_tokens=700")
    assert (result.code, result.err) == (0, "")
    assert "between <answer> and </answer>" in result.out and "ransom_note 1" in result.out
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    settings = TaskPart(use="reasoning-gym:ransom_note", rows=20).model_dump_json()
    assert tasks._distinct_entries(settings) == tasks._distinct_entries.__wrapped__(settings)


def test_held_out_questions_are_never_trained_on(monkeypatch):
    part = TaskPart(use="reasoning-gym:chain_sum", kwargs={"max_terms": 2, "max_digits": 1})
    monkeypatch.setattr(tasks, "_distinct_entries", lambda _: tasks._generate(part))
    log = ReadLog()
    train, held = (
        [row.values["question"] for row in tasks.task_rows(part, is_held, False, log)]
        for is_held in (False, True)
    )
    assert train and held and len({*train, *held}) == len(train) + len(held)
    assert "repeats itself" in log.warnings[0]


@pytest.mark.parametrize("task", EVALUATING)
def test_scorers_that_evaluate_text_accept_answers_and_run_no_program(task, tmp_path):
    row = entry(task)
    program = f"open({str(tmp_path / 'ran')!r}, 'w')"
    texts = [f"<answer>no</answer> So: <answer>\n{row['answer']}\n</answer>", program]
    right, wrong = Reward(f"reasoning-gym:{task}").score_group(example(**row), texts)
    assert right == Score(1.0) and wrong.value < 0.1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "task, text",
    [("boxnet", "[1, 2]"), ("game_of_life", '{"a": 1}'), ("prime_factorization", "no")],
)
def test_an_answer_of_the_wrong_form_is_wrong_not_an_error(task, text):
    assert Reward(f"reasoning-gym:{task}").score(example(**entry(task)), text) == Score(0.0)


def test_a_row_that_its_scorer_cannot_read_is_an_error():
    row = example(**entry("prime_factorization") | {"answer": "unknown"})
    assert "ValueError" in Reward("reasoning-gym:prime_factorization").score(row, "2").error


def test_a_list_is_still_read_as_one():
    row = entry("spiral_matrix")
    listed = str([int(number) for number in row["answer"].split()])
    unguarded = tasks.open_task(TaskPart(use="reasoning-gym:spiral_matrix"), 1)
    score = Reward("reasoning-gym:spiral_matrix").score(example(**row), listed)
    assert score.value == unguarded.score_answer(listed, row) > 0.01


@pytest.mark.parametrize(
    "task, kwargs, message",
    [
        ("chainsum", {}, "Did you mean 'chain_sum'"),
        ("codeio", {}, "running programs"),
        ("chain_sum", {"max_term": 2}, "Did you mean 'max_terms'"),
        ("chain_sum", {"size": 2}, "set 'rows'"),
        ("chain_sum", {"max_terms": 0}, "refuses its settings: max_terms"),
    ],
)
def test_refusals(reward, task, kwargs, message):
    with pytest.raises(InputError, match=message):
        reward({"use": f"reasoning-gym:{task}", "kwargs": kwargs})


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym.factory", None)
    with pytest.raises(InputError, match=r"pip install '\.\[reasoning-gym\]'"):
        Reward("reasoning-gym:chain_sum")
