import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from flash.environments.reward import Reward
from flash.errors import InputError

TURNS = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
NESTED = {"instruction": "Do", "instances": [{"input": "this", "output": "Done"}]}


@pytest.fixture
def text(tokenizer):
    return lambda data: tokenizer.decode(data.train.examples.take([0])[0].tokens)


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": TURNS}, "OpenAI messages"),
        ({"messages": TURNS, "prompt": "Q"}, None),
        ({"messages": json.dumps(TURNS)}, "OpenAI messages"),
        ({"messages": repr(TURNS)}, "OpenAI messages"),
        ({"messages": [TURNS[0] | {"content": [{"type": "text", "text": "Q"}]}, TURNS[1]]}, None),
        ({"conversations": SHAREGPT}, "ShareGPT"),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, "Alpaca"),
        ({"prompt": "Q", "completion": "A", "answer": "B"}, "prompt/completion"),
        ({"prompt": TURNS[:1], "completion": TURNS[1:]}, None),
        ({"input": "Q", "output": "A"}, "prompt/completion"),
        ({" Question ": "Q", "ANSWER": "A"}, "question/answer"),
    ],
)
def test_every_format_gives_the_same_conversation(prepare, text, row, name):
    for algorithm, expected in (("sft", f"{ASKED}A<|im_end|>\n"), ("grpo", ASKED)):
        data = prepare([row], algorithm)
        assert text(data) == expected
        assert name in (None, data.as_json()["format"])


def test_messages_in_a_csv_cell(prepare, text, tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Messages", "tools"], [json.dumps(TURNS, indent=1), ""]])
    assert text(prepare(tmp_path / "a.csv")) == f"{ASKED}A<|im_end|>\n"


def test_a_prompt_that_only_looks_like_json_stays_text(prepare):
    [example] = prepare([{"prompt": "[1, 2]"}], "grpo").train.examples
    assert example.messages == [{"role": "user", "content": "[1, 2]"}]


def test_an_answer_that_only_looks_like_messages_stays_text(trained):
    answer = '[{"role": "cook", "content": "soup"}]'
    assert trained([{"prompt": "Q", "completion": answer}]) == [f"{answer}<|im_end|>"]


def test_alpaca_joins_input_system_and_history(prepare):
    row = {"instruction": "Do", "input": "this", "system": "S", "history": [["q", "a"]]}
    [example] = prepare([row], "grpo", system_prompt="unused").train.examples
    assert [message["content"] for message in example.messages] == ["S", "q", "a", "Do\n\nthis"]


def test_a_reward_gets_a_column_by_its_plain_name_or_its_own(prepare, tmp_path):
    (tmp_path / "a.csv").write_text("Question; Answer ;userId\nQ;007;NA\n")
    (tmp_path / "r.py").write_text(
        "def reward(answer, userId): return answer == '007' and userId == 'NA'"
    )
    train = prepare(tmp_path / "a.csv", "grpo").train
    assert train.measures.columns["answer"] is None
    assert Reward(str(tmp_path / "r.py")).score(*train.examples, "").value == 1


def test_verls_ground_truth_reaches_the_gsm8k_reward(prepare, tmp_path):
    row = {
        "prompt": TURNS[:1],
        "reward_model": {"style": "rule", "ground_truth": "72"},
        "extra_info": {"answer": "So 72"},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path := tmp_path / "a.parquet")
    data = prepare(path, "grpo")
    assert data.as_json()["format"] == "verl"
    assert Reward("gsm8k").score(*data.train.examples, "#### 72").value == 1
    with pytest.raises(InputError, match=r"extra_info.answer.*data.columns.completion"):
        prepare(path)
    assert (
        prepare(path, columns={"completion": "extra_info.answer"}).as_json()["trained_tokens"] == 6
    )


def test_a_mapping_reaches_nested_fields(prepare, trained):
    columns = {
        "prompt": "instruction",
        "input": "instances.0.input",
        "completion": "instances.0.output",
    }
    assert trained([NESTED], columns=columns) == ["Done<|im_end|>"]
    [example] = prepare([NESTED], "grpo", columns=columns).train.examples
    assert example.messages == [{"role": "user", "content": "Do\n\nthis"}]
    assert example.row["completion"] == "Done"


def test_named_columns_win_over_recognised_ones(trained, prepare, text):
    row = {"prompt": "no", "completion": "no", "My Ask": "Q", "a.b": 4}
    assert trained([row], columns={"answer": "a.b"}) == ["4<|im_end|>"]
    assert text(prepare([row], "grpo", prompt_column="my ask")) == ASKED


@pytest.mark.parametrize(
    ("rows", "data", "message"),
    [
        ([{"q": "a", "r": {"s": 1}}], {}, r":1: has no prompt.*columns are: q, r\.s\."),
        ([NESTED], {}, r":1: SFT needs an answer.*instances\.0\.output"),
        ([NESTED], {"columns": {"completion": "instances.0.ouptut"}}, "mean 'instances.0.output'"),
        ([{"ask": "a"}], {"prompt_column": "asks"}, "no column 'asks'. Did you mean 'ask'"),
        ([{"prompt": "a", "answer": "b", "solution": "c"}], {}, "could be answer or solution"),
        ([{"prompt": '[{"role": "user", ', "answer": "b"}], {}, ":1: 'prompt'.*not valid JSON"),
        ([{"messages": [{"role": "user", "content": None}, TURNS[1]]}], {}, "prompt that is empty"),
        ([{"Prompt": "a", "PROMPT": "b"}], {}, "has both 'Prompt' and 'PROMPT'"),
        ([{"prompt": "a", "answer": "b"}, {"answer": "c"}], {}, ":2: 'prompt' is missing or empty"),
        ([{"prompt": "\ud83d", "answer": "b"}], {}, ":1: holds half of a Unicode character"),
        ([{"messages": TURNS}, {"messages": '[{"role": '}], {}, ":2: 'messages'.*not valid JSON"),
        ([{"messages": [*TURNS, {"role": "usr", "content": ""}]}], {}, "number 3.*role 'usr'"),
        ([{"messages": [{"role": "user", "text": "a"}]}], {}, "number 1, that has no content"),
        ([{"messages": [{"role": "user", "content": [{"type": "audio"}]}]}], {}, "type 'audio'"),
    ],
)
def test_unclear_rows_are_refused_with_the_fix(prepare, rows, data, message):
    with pytest.raises(InputError, match=message):
        prepare(rows, **data)
