import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flash.environments.built_in.formulas import formulas_only
from flash.environments.built_in.multiple_choice import chosen_letter
from flash.environments.pool import RewardPool
from flash.environments.probe import probe_reward
from flash.environments.reward import Reward, Score
from flash.errors import InputError
from tests.environments.rewards.conftest import example


@pytest.mark.parametrize(
    "completion, answer, value",
    [
        ("So it is $\\boxed{0.5}$.", "\\frac{1}{2}", 1),
        ("The answer is 2^3/16", 0.5, 1),
        ("The answer is $1 + x$", "x+1", 1),
        ("First 3, and then the answer is 1,000.", 1000, 1),
        ("\\boxed{72}", "48 / 2 = 24, and 48 + 24 = 72\n#### 72", 1),
        ("\\boxed{\\sqrt{8}}", "Adding $1$ gives $\\boxed{2\\sqrt{2}}$.", 1),
        ("\\boxed{2}", "2\\sqrt{2}", 0),
        ("\\boxed{\\begin{pmatrix}1\\\\2\\end{pmatrix}}", "1", 0),
        ("", 0, 0),
        ("4", "", None),
    ],
)
def test_math(completion, answer, value):
    assert Reward("math").score(example(answer=answer), completion) == Score(value)


def test_a_math_timeout_is_an_error_not_a_wrong_answer(monkeypatch):
    from math_verify.errors import TimeoutException

    def slow(*_):
        raise TimeoutException

    monkeypatch.setattr("math_verify.grader.sympy_expr_eq", slow)
    assert "did not settle" in Reward("math").score(example(answer="1"), "2").error


@pytest.mark.parametrize(
    "text", ["open({!r}, 'w')", "sin(\"open({!r}, 'w')\")", "(lambda: 1)()", "(1).real"]
)
def test_sympy_reads_formulas_but_runs_no_program(tmp_path, text):
    from sympy import Symbol, parse_expr, sin

    with formulas_only():
        assert parse_expr("2 * sin(x)") == 2 * sin(Symbol("x"))
        with pytest.raises(ValueError):
            parse_expr(text.format(str(tmp_path / "ran")))
    assert not (tmp_path / "ran").exists()
    assert parse_expr("(lambda: 1)()") == 1


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(InputError, match="pip install 'math-verify"):
        Reward("math")


@pytest.mark.parametrize(
    "options, completion, answer, value",
    [
        ({}, " New\nYork ", "New York", 1),
        ({}, "paris", "Paris", 0),
        ({"ignore_case": True}, "paris", ["Lutetia", "Paris"], 1),
        ({}, "cafe\u0301", "caf\u00e9", 1),
        ({}, "0", 0, 1),
        ({"extract": "<a>(.*?)</a>"}, "<a>1</a> no, <a>\n2</a>", "2", 1),
        ({"extract": "<a>(.*?)</a>"}, "2", "2", 0),
        ({}, "", "", None),
        ({}, "<think>\nRome?\n</think>\n\nParis", "Paris", 1),
        ({}, "The prompt opened this.</think>Paris", "Paris", 1),
        ({}, "<think>Paris</think>Rome", "Paris", 0),
        ({}, "<think>Paris", "Paris", 0),
        ({}, "Rome <think>no</think>Paris", "Paris", 0),
        ({}, "<think>a</think>b", "<think>a</think>b", 1),
        ({"extract": r"^\d+"}, "<think>1</think>\n2 apples", "2", 1),
        ({"extract": "<think>(.*)</think>"}, "<think>1</think>2", "1", 1),
    ],
)
def test_exact_match(reward, options, completion, answer, value):
    loaded = reward({"exact_match": options | {"column": "city"}})
    assert loaded.required_columns == ["city"]
    score = loaded.score(example(city=answer), completion)
    assert (score.value, score.error) == (value, None)


def test_regex(reward):
    scores = reward({"regex": {"pattern": "^<t>.*</t>"}}).score_group(
        example(), ["<t>a\nb</t> c", "c <t></t>"]
    )
    assert [score.value for score in scores] == [1, 0]


@pytest.mark.parametrize(
    "text, letter",
    [
        ("B", "B"),
        ("(c)", "C"),
        ("A. Paris", "A"),
        ("I think the answer is **B**.", "B"),
        ("**Answer:** (D) Rome", "D"),
        ("The answer is A because it is.", "A"),
        ("The answer is option C, I think.", "C"),
        ("Answer: A\nNo wait, the answer is \\boxed{\\text{C}}", "C"),
        ("<answer>b</answer>", "B"),
        ("Let me see.\nD", "D"),
        ("A cat sat here.", None),
        ("I don't know", None),
        ("The answer is a city.", None),
        ("The answer is Berlin", None),
        ("The answer is A or B", None),
        ("Answer: (B), (C)", None),
        ("A) one\nB) two", None),
        ("U.S. states", None),
    ],
)
def test_the_chosen_letter(text, letter):
    assert chosen_letter(text) == letter


@given(st.text("ABIa() .*\n:{}", max_size=20), st.sampled_from("ABCDI"))
def test_a_closing_answer_wins_over_whatever_came_before(text, letter):
    assert chosen_letter(text) in (None, *"ABI")
    assert chosen_letter(f"{text}\nThe answer is {letter}.") == letter


@pytest.mark.parametrize(
    "answer, choices",
    [
        ("b", None),
        (1, ["1", "0"]),
        ("1", None),
        ("Rome", ["Oslo", "Rome"]),
        ("2", {"label": ["1", "2"]}),
    ],
)
def test_a_rows_answer_is_a_letter_a_position_or_a_choice(answer, choices):
    scores = Reward("multiple_choice").score_group(example(answer=answer, choices=choices), "AB")
    assert scores == [Score(0), Score(1)]


def test_an_answer_that_is_no_choice_is_an_error():
    assert "be a letter" in Reward("multiple_choice").score(example(answer="Rome"), "A").error


def test_json_schema(reward, tmp_path):
    schema = {
        "$defs": {"age": {"type": "number"}},
        "type": "object",
        "required": ["age"],
        "properties": {"age": {"$ref": "#/$defs/age"}},
    }
    (tmp_path / "shape.json").write_text(json.dumps(schema))
    good = ['{"age": 3}', '```json\n{"age": 3}\n```\n']
    bad = ['{"age": "3"}', '{"age": NaN}', 'Here: {"age": 3}', "[" * 100_000, ""]
    good += [f"<think>{{}}</think>\n{text}" for text in good] + ['{"age": 3, "x": "</think>"}']
    bad += ['<think>{"age": 3}</think>', '<think>{"age": 3}']
    for options in ({"schema": schema}, {"schema": "shape.json"}, {"column": "shape"}):
        loaded = reward({"json_schema": options})
        scores = loaded.score_group(example(shape=json.dumps(schema)), good + bad)
        assert [score.value for score in scores] == [1] * len(good) + [0] * len(bad)
    assert Reward("json_schema").score_group(example(), ["[1]", "[1"]) == [Score(1), Score(0)]


def test_a_schema_is_checked_and_nothing_is_fetched_for_it(reward, tmp_path):
    (tmp_path / "other.json").write_text("{}")
    outside = {"items": {"$ref": (tmp_path / "other.json").as_uri()}}
    with pytest.raises(InputError, match="fetches no schema"):
        reward({"json_schema": {"schema": outside}})
    with pytest.raises(InputError, match=r"wrong at \$\.type"):
        reward({"json_schema": {"schema": {"type": "objcet"}}})
    by_row = reward({"json_schema": {"column": "shape"}})
    assert "fetches no schema" in by_row.score(example(shape=outside), "[1]").error
    hidden = {"$ref": "#/odd", "odd": outside}
    assert "Unresolvable" in by_row.score(example(shape=hidden), "[1]").error


def test_the_probe_finds_the_form_of_answer_that_a_reward_accepts():
    with RewardPool("multiple_choice", 1, 60) as pool:
        probes = probe_reward(pool, [example(answer=2)])
    assert [(probe.completion, probe.score.value) for probe in probes] == [
        *(("2", 0), ("I am not sure.", 0), ("", 0), ("C", 1))
    ]
