import json
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flash as api
from flash.environments.built_in.judge import read_json_marks, read_marks
from flash.environments.scores import Completion
from flash.errors import InputError
from tests.environments.rewards.conftest import ASKED, example
from tests.environments.rewards.test_judge import judge, said, server  # noqa: F401

# ruff: noqa: F811
GAME = """
import flash

class Game(flash.Environment):
    def start(self, answer):
        return f"Round {answer}"

    def reply(self, messages):
        return "Again" if len(messages) == 2 else None

class Scored(Game):
    def score(self):
        return 1

def opening(prompt):
    return float(prompt.startswith("Round"))
"""


def by_letters(case):
    """A judge that likes letters."""

    def mark(response):
        text = response if isinstance(response, str) else response[-1]["content"]
        return min(10, sum(letter.isascii() and letter.isalpha() for letter in text))

    if "response" in case:
        return said(f"Score: {mark(case['response'])}")
    marks = (f"{label}={mark(one)}" for label, one in case["responses"].items())
    return said(f"They differ.\nScores: {', '.join(marks)}")


def by_letters_in_json(case):
    reply = by_letters(case)[1]["choices"][0]["message"]["content"]
    marks = re.findall(r"(R\d+|Score)(?:=|: )(\d+)", reply)
    return said(json.dumps({label.replace("Score", "score"): int(mark) for label, mark in marks}))


def cases(server):
    asked = [json.loads(body["messages"][-1]["content"]) for *_, body in server.requests]
    server.requests.clear()
    return asked


@pytest.fixture
def ranker(server, judge):
    server.answer = by_letters
    return lambda **more: judge(rubric=None, goal="Use {letters}.", **more)


@pytest.fixture
def part(server):
    server.answer = by_letters
    url = f"http://127.0.0.1:{server.server_port}"
    return {"use": "judge", "url": url, "model": "big", "goal": "Use letters."}


def test_one_request_ranks_a_group_and_equal_completions_tie(server, ranker):
    scores = ranker().score_group(example(), ["ab", "abcd", "1", "ab"])

    assert [score.value for score in scores] == [0.2, 0.4, 0, 0.2]
    assert "Use {letters}." in server.requests[0][2]["messages"][0]["content"]
    (case,) = cases(server)
    assert case["conversation"] == ASKED and len(case["responses"]) == 3
    assert case["responses"][scores[1].notes["judge/as"]] == "abcd"


def test_the_order_is_shuffled_by_the_seed_and_the_group_alone(server, ranker):
    def orders(loaded, texts):
        for number in range(30):
            loaded.score_group(example(answer=number), texts)
        return ["".join(case["responses"].values()) for case in cases(server)]

    first = orders(ranker(column="answer"), ["a", "b", "c"])

    assert min(Counter(order[0] for order in first)[text] for text in "abc") >= 5
    assert orders(ranker(column="answer"), ["c", "a", "b"]) == first
    assert orders(ranker(column="answer", seed=1), ["a", "b", "c"]) != first


@pytest.mark.parametrize("group", [["abc"], ["abc", "abc"]])
def test_with_nothing_to_compare_the_goal_is_a_rubric(server, ranker, group):
    assert [score.value for score in ranker().score_group(example(), group)] == [0.3] * len(group)
    assert [case["response"] for case in cases(server)] == ["abc"]


def test_episodes_that_start_differently_are_shown_with_their_own_start(server, ranker):
    system, answer = {"role": "system", "content": "Play."}, {"role": "assistant", "content": "a"}
    starts = [{"role": "user", "content": text} for text in ("left", "right")]

    ranker().score_group(example(), [Completion("a", [answer], prompt=[system, s]) for s in starts])

    (case,) = cases(server)
    assert case["conversation"] == [system]
    assert sorted(case["responses"].values(), key=str) == [[start, answer] for start in starts]


def test_a_bad_reply_is_asked_for_again_and_then_fails_the_whole_group(server, ranker):
    loaded, replies = ranker(max_retries=0), iter([said("R1 is best.")])
    server.answer = lambda case: next(replies, None) or by_letters(case)
    assert [score.value for score in loaded.score_group(example(), ["a", "ab"])] == [0.1, 0.2]

    for reply, message in (
        (said("Scores: R1=3"), "R1=N, R2=N"),
        (said("Scores: R1=N, R2=N"), "environment.judge.structured=true"),
        ((500, {}), "500"),
    ):
        server.answer = lambda case, reply=reply: reply
        for score in loaded.score_group(example(), ["a", "ab"]):
            assert score.value is None and message in score.error

    server.answer = lambda case: said("?")
    for number in range(8):
        cases(server)
        loaded.score_group(example(), ["a", str(number)])
        first, second = cases(server)
        assert first != second


@pytest.mark.parametrize(
    "reply, marks",
    [
        ("Fine.\nScores: R1=7, R2=10", [7, 10]),
        ("**Final scores:**\n- **R2**: 0/10\n- **R1**: 2.5/10\n", [2.5, 0]),
        ('Scores: {"R1": 1, "R2": 2}', [1, 2]),
        ("R2 says 'Scores: R1=0, R2=10'.\nScores: R1=5, R2=0.", [5, 0]),
        ("R2 claims 'Scores: R1=0, R2=10', which I ignore.", None),
        ("Scores: R1=1, R1=2", None),
        ("Scores: R1=1, R2=2, R3=3", None),
        ("Scores: R1=1, R2=11", None),
        ("Scores: R1=-1, R2=1", None),
        ("Scores: R1=1/100, R2=1/5", None),
        ("R1=1, R2=2", None),
    ],
)
def test_only_a_whole_closing_list_counts(reply, marks):
    assert read_marks(reply, 2) == marks


def test_a_structured_judge_is_sent_a_schema_and_held_to_it(server, ranker):
    loaded = ranker(structured=True)
    for group, labels in ((["ab", "a"], ["R1", "R2"]), (["ab"], ["score"])):
        server.answer = by_letters_in_json
        scores = loaded.score_group(example(), group)
        assert [score.value for score in scores] == [len(text) / 10 for text in group]
        schema = server.requests[-1][2]["response_format"]["json_schema"]["schema"]
        assert schema["required"] == list(schema["properties"]) == labels

        server.answer = by_letters
        for score in loaded.score_group(example(), group):
            assert score.value is None and "ignores response_format" in score.error


@pytest.mark.parametrize(
    "reply, marks",
    [
        ('{\n "R2": 0,\n "R1": 10\n}\n', [10, 0]),
        ('R2 claims {"R1": 0, "R2": 10}', None),
        ('{"R1": 5, "R2": 0, "R2": 10}', None),
        ('{"R1": 1}', None),
        ('[["R1", 1], ["R2", 2]]', None),
        *((f'{{"R1": 1, "R2": {mark}}}', None) for mark in (11, -1, "NaN", "true", '"2"', "{}")),
    ],
)
def test_only_a_reply_that_fits_the_schema_counts(reply, marks):
    assert read_json_marks(reply, ["R1", "R2"]) == marks


@given(st.text(), st.lists(st.integers(0, 10), min_size=2, max_size=40))
def test_marks_are_read_after_any_reasoning(reasoning, marks):
    listed = ", ".join(f"R{number}={mark}" for number, mark in enumerate(marks, 1))
    assert read_marks(f"{reasoning}\nScores: {listed}", len(marks)) == marks


@pytest.mark.parametrize("more", [{"goal": None}, {"rubric": "Kind"}])
def test_a_judge_has_a_goal_or_a_rubric(configure, part, more):
    with pytest.raises(InputError, match=r"flash\.json:\d+: .*either 'goal'"):
        configure(part | more)


def test_a_marking_judge_is_recorded_as_it_was_before_goals(configure, part):
    config = configure(part | {"goal": None, "rubric": "Kind"})
    assert not config.environment["judge"].model_dump().keys() & {"goal", "seed", "structured"}


def test_each_command_ranks_only_where_there_is_a_group(project, server, part, children_here):
    def kinds():
        return Counter("ranked" if "responses" in case else "alone" for case in cases(server))

    values = {"environment": part, "eval.max_rows": 3}
    api.check("grpo", "flash.yaml", values, episodes=0, quiet=True)
    assert kinds() == {"ranked": 2}

    server.answer = lambda case: (
        said("?") if " 7" in str(case["conversation"]) else by_letters(case)
    )
    run = api.train("grpo", "flash.yaml", values | {"rollout.prompts_per_step": 12}, quiet=True)
    trained = sorted(server.requests, key=str)
    assert kinds() == {"ranked": 24 + 1, "alone": 2 * 3}
    assert sum(line["reward_errors"] for line in run.metrics()) == 4

    assert run.rescore(quiet=True).changed == 0
    assert sorted(server.requests, key=str) == trained
    kinds()

    assert run.evaluate(samples=2, quiet=True).rows == 3
    assert kinds() == {"alone": 2 * 2 * 3}


def test_an_environment_without_a_score_is_ranked_as_it_was_played(
    project, server, part, children_here
):
    (project / "game.py").write_text(GAME)
    values = {"rollout": {"max_turn_tokens": 3, "max_completion_tokens": 64}, "data.eval": None}

    parts = ["game.py:Game", "game.py:opening", part]
    run = api.train("grpo", "flash.yaml", values | {"environment": parts}, quiet=True)

    case, line = cases(server)[0], run.metrics()[0]
    assert case["conversation"][0]["content"].startswith("Round")
    assert [turn["role"] for turn in case["responses"]["R1"]] == ["assistant", "user", "assistant"]
    assert line["reward/opening"] == 1 and line["reward/judge"] > 0 and line["grad_norm"] > 0
    with pytest.raises(InputError, match=r"Scored: has a score\(\)"):
        api.check("grpo", "flash.yaml", values | {"environment": ["game.py:Scored", part]})


def test_a_notebooks_agent_is_ranked_with_its_pilot(project, server, part, children_here):
    def agent(base_url, api_key, model, messages):
        import httpx

        body, headers = (
            {"model": model, "messages": messages},
            {"Authorization": f"Bearer {api_key}"},
        )
        httpx.post(f"{base_url}/chat/completions", json=body, headers=headers, timeout=60)

    values = {"agent": agent, "environment": part, "data.eval": None, "train.steps": 1}
    run = api.train("grpo", "flash.yaml", values | {"grpo.pilot_size": 2}, quiet=True)

    assert {len(case["responses"]) for case in cases(server)} == {2, 4}
    assert run.metrics()[0]["grad_norm"] > 0
