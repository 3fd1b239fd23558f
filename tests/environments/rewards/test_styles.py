import re

import pytest

from flash.environments.reward import Completion, Progress, Score
from flash.errors import InputError
from tests import tiny
from tests.environments.rewards.conftest import ASKED, example

THREE_WAYS = """
def grade(text, truth):
    return None if not text else (truth in text) + 1 / len(text)

def native(completion, ground_truth):
    return grade(completion, ground_truth)

def trl(completions, ground_truth, **kwargs):
    return [grade(c[0]["content"], truth) for c, truth in zip(completions, ground_truth)]

def verl(data_source, solution_str, ground_truth, extra_info=None):
    return grade(solution_str, ground_truth)

def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return list(map(grade, solution_strs, ground_truths))
"""
WAYS = ("native", "trl", "verl", "verl_batch")
VERL_ROW = {
    "prompt": ASKED,
    "data_source": "sums",
    "reward_model": {"ground_truth": "4"},
    "extra_info": {"index": 7},
}
EPISODE = Completion(
    "4",
    [
        {"role": "assistant", "content": "add"},
        {"role": "tool", "content": "four"},
        {"role": "assistant", "content": "4"},
    ],
)


def values(scores):
    return [score.value for score in scores]


@pytest.mark.parametrize("name", WAYS)
def test_one_function_written_each_way_gives_the_same_scores(reward, name):
    loaded = reward(f"env.py:{name}", source=THREE_WAYS)
    row, texts = example(**VERL_ROW, ground_truth="4"), ["4", "It is 4.", "five", ""]
    assert loaded.wants_groups == (name in ("trl", "verl_batch"))
    assert set(loaded.required_columns) - {"data_source"} == {"ground_truth"}
    expected = [Score(2.0), Score(1.125), Score(0.25), Score()]
    assert loaded.score_group(row, texts) == [loaded.score(row, text) for text in texts] == expected


def test_in_a_run_each_way_is_its_own_metric_and_they_agree(project, make_job):
    from tests.conftest import train_here

    rows = [VERL_ROW | {"prompt": [{"role": "user", "content": f"Say {n}"}]} for n in range(8)]
    tiny.write_rows(project / "train.jsonl", rows)
    source = """
def state(completion_ids, trainer_state, log_metric, **kwargs):
    log_metric("done", trainer_state.global_step / trainer_state.max_steps)
    return [len(ids) for ids in completion_ids]
"""
    (project / "ways.py").write_text(THREE_WAYS + source)
    parts = ", ".join(f"ways.py:{name}" for name in (*WAYS, "state"))
    given = ("environment.state.weight=0", "data.eval=null", "engine.agent_loop_workers=1")
    for step, line in enumerate(train_here(make_job(f"environment=[{parts}]", *given))):
        assert len({line[f"reward/{name}"] for name in WAYS}) == 1
        assert line["reward"] == pytest.approx(4 * line["reward/native"])
        assert line["reward/state"] == line["completion_tokens"]
        assert (line["reward/state/done"], line["reward_errors"]) == (step / 2, 0)
    assert step == 1


SPY = """
def reward(completions, log_extra, trainer_state, **kwargs):
    del kwargs["log_metric"]
    log_extra("got", [(completions, trainer_state.global_step, kwargs)] * len(completions))
    return [0] * len(completions)
"""


def test_a_trl_function_gets_what_trl_passes(reward):
    group = [Completion("a", token_ids=[1]), Completion("b", token_ids=[2, 3])]
    row = example(level=3, completion="gold")
    _, score = reward("env.py", source=SPY).score_group(row, group, Progress(5, 9))
    columns = {"level": [3, 3], "prompts": ["2+2?"] * 2, "completion_ids": [[1], [2, 3]]}
    assert score.notes == {"got": str((["a", "b"], 5, columns))}


@pytest.mark.parametrize(
    "row, setting, completion, expected",
    [
        ({"prompt": ASKED}, "null", "4", [{"role": "assistant", "content": "4"}]),
        ({"prompt": "", "chat": ASKED}, "null", "4", [{"role": "assistant", "content": "4"}]),
        ({"messages": ASKED}, "null", "4", "4"),
        ({}, "true", "4", [{"role": "assistant", "content": "4"}]),
        ({"prompt": ASKED}, "false", "4", "4"),
        ({}, "null", EPISODE, EPISODE.turns),
    ],
)
def test_completions_take_the_prompts_form(reward, row, setting, completion, expected):
    prompt = "2+2?" if expected == "4" else ASKED
    source = f"""
def reward(prompts, completions, **kwargs):
    return [(prompts, completions) == {([prompt], [expected])!r}]
"""
    loaded = reward("env.py", f"reward.conversational={setting}", source=source)
    assert loaded.score(example(**row), completion) == Score(1.0)


def test_a_function_that_expects_messages_is_told_how_to_get_them(reward):
    source = "def reward(completions, **kwargs): return [c[0]['content'] for c in completions]"
    assert (
        "reward.conversational=true" in reward("env.py", source=source).score(example(), "4").error
    )


@pytest.mark.parametrize(
    "source",
    [
        "async def reward(completions, **kwargs): return [None, 2]",
        "import numpy\ndef reward(completions): return numpy.array([numpy.nan, 2])",
        "def reward(completion_ids, **kwargs): return iter([None, 2])",
        "def reward(prompts=None, completions=None, **kwargs): return None, 2",
        "class R:\n async def __call__(self, completions, **kw): return [None, 2]\nreward = R()",
        "import functools\ndef _f(completions, n, **kw): return [None, n]\n"
        "reward = functools.partial(_f, n=2)",
    ],
)
def test_every_kind_of_callable_and_result_that_trl_takes(reward, source):
    loaded = reward("env.py", source=source)
    assert loaded.required_columns == []
    assert loaded.score_group(example(), ["a", "b"]) == [Score(), Score(2.0)]


@pytest.mark.parametrize("result", ["[1]", "1.0", "None", "'ab'", "[1, 2, 3]", "1 / 0"])
def test_a_failed_batch_is_an_error_for_each_completion(reward, result):
    loaded = reward("env.py", source=f"def reward(completions): return {result}")
    first, second = loaded.score_group(example(), ["a", "b"])
    assert first == second and first.value is None
    assert "one result for each" in first.error or "ZeroDivisionError" in first.error


def test_a_verl_function_gets_verls_row_and_may_return_text(reward):
    source = """
def helper(): ...
async def compute_score(data_source, solution_str, ground_truth, extra_info, bonus, **rest):
    assert (data_source, ground_truth, rest) == ("sums", "4", {})
    index = extra_info.pop("index")
    turns = extra_info["num_turns"]
    return {"score": index + bonus, "acc": True, "turns": turns, "pred": solution_str, "x": None}
"""
    loaded = reward({"v": {"use": "env.py", "kwargs": {"bonus": 1}}}, source=source)
    assert loaded.required_columns == ["data_source", "ground_truth"]
    plain, episode = loaded.score_group(example(**VERL_ROW, ground_truth="other"), ["4", EPISODE])
    assert plain == Score(8, {"v": 8, "v/acc": 1, "v/turns": 2}, notes={"v/pred": "4"})
    assert (episode.parts["v/turns"], episode.notes) == (4, {"v/pred": "add\nfour\n4"})


@pytest.mark.parametrize(
    "signature, text",
    [
        ("completion, completions", "completion"),
        ("messages, completions", "messages[-1]['content']"),
        ("messages, prompts, completion_ids=None", "messages[-1]['content']"),
        ("messages, completion_ids=None", "messages[-1]['content']"),
        ("solution_str, **rest", "rest['completion']"),
        ("**rest", "rest['completion']"),
    ],
)
def test_a_native_function_may_take_columns_with_other_styles_names(reward, signature, text):
    loaded = reward("env.py", source=f"def reward({signature}): return len({text})")
    row = example(completions=["x"], prompts="y", solution_str="z")
    assert set(loaded.required_columns) <= set(row.row)
    assert values(loaded.score_group(row, ["four", "ab"])) == [4, 2]


def test_the_config_can_name_a_style_that_the_signature_hides(reward):
    source = "def reward(**kwargs): return list(map(len, kwargs['completions']))"
    assert (
        reward({"use": "env.py", "style": "trl"}, source=source).score(example(), "ab").value == 2
    )


def test_parts_add_up_by_weight_and_leave_out_none(reward):
    source = """
def a(completion): return {"x": {"score": 1, "inner": 5}, "y": None, "z": None}[completion]
def b(completions): return [None if text == "z" else 4 for text in completions]
def watched(completion): return 100
"""
    parts = [
        "env.py:a",
        {"use": "env.py:b", "weight": -0.5},
        {"use": "env.py:watched", "weight": 0},
    ]
    x, y, z, other = reward(parts, source=source).score_group(example(), list("xyz?"))
    assert x == Score(-1, {"a": 1, "a/inner": 5, "b": 4, "watched": 100})
    assert y == Score(-2, {"b": 4, "watched": 100})
    assert z == Score(None, {"watched": 100})
    assert other.value is None and "part 'a'" in other.error and "KeyError" in other.error


def test_async_parts_run_together_and_plain_ones_may_run_a_loop(reward):
    source = """
import asyncio
barrier = asyncio.Barrier(3)
async def a(completion): return await asyncio.wait_for(barrier.wait(), 20) * 0 + 1
async def b(completions): return [await a("")] * len(completions)
def c(completion): return asyncio.run(asyncio.sleep(0, 1))
"""
    loaded = reward(["env.py:a", "env.py:b", "env.py:c"], source=source)
    assert values(loaded.score_group(example(), ["x", "y"])) == [3, 3]


def test_kwargs_that_a_function_does_not_take_are_refused(reward):
    with pytest.raises(InputError, match="Did you mean 'bonus'"):
        reward({"use": "env.py", "kwargs": {"bonsu": 1}}, source="def f(completion, bonus=0): ...")


@pytest.mark.parametrize("name", ["verl", "verl_batch"])
def test_the_fix_for_rows_without_verls_columns_works_as_printed(project, flash, name):
    tiny.write_rows(
        project / "sums.jsonl", [{"question": f"{n}?", "answer": "4"} for n in range(8)]
    )
    (project / "ways.py").write_text(THREE_WAYS)
    words = ["check", "grpo", "--episodes", 0, "data.train=sums.jsonl", "data.eval=null"]
    words.append(f"environment=ways.py:{name}")
    refused = flash(*words)
    by_column, constant, truth = re.findall(r"[\w.]+=\w+", refused.err)
    assert refused.code == 2 and by_column == "data.columns.data_source=COLUMN"
    assert truth == "data.columns.ground_truth=answer"
    followed = flash(*words, constant, truth)
    assert followed.code == 0 and "error" not in followed.out, followed.err
