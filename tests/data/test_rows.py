"""Rows as other trainers and APIs write them: what is trained, and what is said of the rest."""

import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flash.config.schema import DataConfig
from flash.data.cells import as_text, unpacked
from flash.data.conversations import read_conversations
from flash.data.rows import Row
from flash.data.tool_use import read_tools
from flash.data.turns import read_turns
from flash.environments.reward import Reward
from flash.errors import InputError
from tests.data import templates

END = "<|im_end|>"
SCHEMA = {"type": "object", "properties": {"town": {"type": "string"}}}
FUNCTION = {"name": "rain", "description": "Millimetres today.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **keys):
    return {"role": "assistant", "content": content} | keys


def call(town):
    return {"type": "function", "function": {"name": "rain", "arguments": {"town": town}}}


def retried(first):
    return {"messages": [user("Q"), first, user("Again"), assistant("good")]}


@pytest.fixture
def read(prepare, tokenizer):
    """Every trained text, and the warnings as one."""

    def run(rows, **options):
        data = prepare(rows, **options)
        spans = (e.tokens[start:end] for e in data.train.examples for start, end in e.trained)
        texts = [tokenizer.decode(span).removesuffix(END) for span in spans]
        return texts, "\n".join(data.warnings)

    return run


@pytest.fixture
def saved(tmp_path):
    def save(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def test_every_spelling_of_a_turns_flag_is_followed(read):
    keys = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
    keys += ("train", "training", "trainable")
    off = [{key: value} for key in keys for value in (0, 0.0, False, "false", "0")]
    off += [{"masked": True}, {"mask": True}, {"weight": 1, "loss": False}]
    off += [{"train_detail": [{"begin_offset": 0, "end_offset": 4, "train": False}]}]
    on = [{key: value} for key in keys for value in (1, 1.0, True, "True", None)]
    on += [{"masked": False}, {"train_detail": [{"train": True}]}]
    for flags, is_trained in ((off, False), (on, True)):
        rows = [retried(assistant(f"try {n}", **flag)) for n, flag in enumerate(flags)]
        texts, said = read(rows)
        assert len(texts) == len(rows) * (1 + is_trained) and texts.count("good") == len(rows)
        assert not said


@pytest.mark.parametrize(
    ("row", "texts", "said"),
    [
        (retried(assistant("a", weight=0.5)), ["a", "good"], "at full weight in 1 row"),
        (retried(assistant("a", mask=1)), ["good"], "could mean either"),
        (retried(assistant("a", train="later")), ["good"], "could mean either"),
        (retried(assistant([{"text": "a", "train": False}, {"text": "b"}])), ["good"], "only part"),
        ({"messages": [user("Q") | {"train": True}, assistant("a")]}, ["a"], "not the assistant's"),
        (retried(assistant("a")) | {"loss_mask": [0, 0, 0, 1]}, ["good"], ""),
        ({"prompt": "Q", "completion": [assistant("a", loss=False), assistant("b")]}, ["b"], ""),
    ],
)
def test_a_flag_that_cannot_be_followed_is_counted(read, prepare, row, texts, said):
    found, warnings = read([row])
    assert found == texts and said in warnings and bool(said) == bool(warnings)
    assert not prepare([row], "grpo").warnings


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [("label", True, False), ("Label", "TRUE", "FALSE"), ("kto_tag", 1, 0)],
)
def test_an_answer_labelled_bad_is_dropped_and_counted(read, prepare, column, good, bad):
    rows = [{"messages": [user("Q"), assistant(text)]} for text in ("right", "wrong")]
    rows = [rows[0] | {column: good}, rows[1] | {column: bad}]
    texts, said = read(rows)
    assert texts == ["right"] and f"Dropped 1 of 2 rows, whose '{column.lower()}' is false" in said
    assert read(rows, ignore_columns=[column]) == (["right", "wrong"], "")
    assert prepare(rows).as_json()["dropped"] == 1 and prepare(rows, "grpo").as_json()["rows"] == 2


def test_a_label_that_is_a_class_or_the_answer_drops_nothing(read):
    def rows(answers, labels):
        pairs = enumerate(zip(answers, labels, strict=True))
        return [{"prompt": f"Q{n}", "completion": a, "label": label} for n, (a, label) in pairs]

    assert read(rows("abc", [0, 1, 2])) == (list("abc"), "")
    assert read(rows("aba", [0, 1, 0])) == (list("aba"), "")
    verdicts = rows("ab", [True, False])
    assert read(verdicts, columns={"completion": "label"}) == (["true", "false"], "")
    texts, said = read(rows("abc", [0, 1, 0]))
    assert texts == list("abc") and "Trained on 2 rows whose 'label' is 0" in said


EARLIER = [user("Hi"), assistant("Hello"), user("Q")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": EARLIER, "chosen": "good"},
        {"prompt": EARLIER, "chosen": [assistant("good")]},
        {"prompt": "Q", "chosen": [*EARLIER, assistant("good")]},
        {"chosen": json.dumps([*EARLIER, assistant("good")])},
        {"conversations": EARLIER, "chosen": {"from": "gpt", "value": "good"}},
    ],
)
def test_sft_trains_the_chosen_answer_and_says_so(read, prepare, tokenizer, row):
    rows = [row | {"rejected": "bad"}]
    texts, said = read(rows)
    assert texts == ["good"] and "SFT trains on 'chosen'" in said
    [example] = prepare(rows).train.examples
    [plain] = prepare([{"messages": [*EARLIER, assistant("good")]}]).train.examples
    assert example.tokens == plain.tokens
    prompts = prepare(rows, "grpo")
    assert prompts.train.examples.take([0])[0].messages[-1] == user("Q") and not prompts.warnings


def test_a_whole_conversation_is_an_answer_only_to_its_own_prompt(read):
    talk = [user("Q"), assistant("good")]
    assert read([{"prompt": "Q", "best": talk}], columns={"completion": "best"}) == (["good"], "")
    assert read([{"prompt": "Write a chat", "completion": talk}])[0] == [json.dumps(talk)]
    with pytest.raises(InputError, match="'chosen' is a whole conversation, but not one that"):
        read([{"prompt": "Other", "chosen": talk}])


@pytest.mark.parametrize(
    "tool",
    [
        TOOL,
        FUNCTION,
        {"function": FUNCTION},
        {"type": "function"} | FUNCTION,
        FUNCTION | {"parameters": json.dumps(SCHEMA)},
        {"name": "rain", "description": "Millimetres today.", "input_schema": SCHEMA},
    ],
)
def test_a_tool_is_shown_as_openais_clients_send_it(tool):
    for cell in (tool, [tool], json.dumps([tool]), [json.dumps(tool)]):
        assert json.dumps(read_tools(cell)) == json.dumps([TOOL])


def test_tools_reach_the_template_from_either_column(prepare, tokenizer):
    for column in ("tools", "functions"):
        row = {column: [FUNCTION], "messages": [user("Q"), assistant("A")]}
        [example] = prepare([row], template=templates.QWEN3).train.examples
        assert json.dumps([TOOL]) in tokenizer.decode(example.tokens)


def spelt(town, key="arguments"):
    return json.dumps({"name": "rain", key: {"town": town}})


@pytest.mark.parametrize(
    "turns",
    [
        [
            assistant("Looking."),
            *({"role": "tool_call", "content": spelt(town)} for town in ("Ayr", "Hull")),
            *({"role": "tool_response", "content": text} for text in ("4", [])),
        ],
        [
            {"from": "gpt", "value": "Looking."},
            {"from": "function-call", "value": f"[{spelt('Ayr')}, {spelt('Hull', 'parameters')}]"},
            *({"from": "observation", "value": text} for text in ("4", "[]")),
        ],
        [
            assistant(
                [{"type": "text", "value": "Looking."}]
                + [{"type": "tool_call", "value": spelt(town)} for town in ("Ayr", "Hull")]
            ),
            *({"role": "tool", "content": [{"type": "text", "value": t}]} for t in ("4", "[]")),
        ],
        [
            assistant(
                [{"type": "text", "text": "Looking."}]
                + [
                    {"type": "tool_use", "name": "rain", "input": {"town": t}}
                    for t in ("Ayr", "Hull")
                ]
            ),
            user([{"type": "tool_result", "content": text} for text in ("4", "[]")]),
        ],
    ],
)
def test_calls_and_results_in_other_shapes_read_as_openais(turns):
    assert read_turns(turns) == [
        assistant("Looking.", tool_calls=[call("Ayr"), call("Hull")]),
        *({"role": "tool", "content": text} for text in ("4", "[]")),
    ]


def test_a_call_that_is_switched_off_does_not_join_a_trained_turn():
    turns = [assistant("Looking."), {"role": "tool_call", "content": spelt("Ayr"), "loss": False}]
    assert [message.get("weight") for message in read_turns(turns)] == [None, 0]


def test_parts_hold_their_text_under_any_usual_key():
    for key in ("text", "value", "content"):
        parts = [{"type": "reasoning", key: "So"}, {"type": "text", key: "A"}]
        assert read_turns([assistant(parts)]) == [assistant("A", reasoning_content="So")]
    assert read_turns([user({"type": "text", "text": "Q"})]) == [user("Q")]
    [shown] = read_turns([user([{"type": "image_url", "value": "a.png"}])])
    assert shown["content"] == [{"type": "image", "image": "a.png"}]


WORDS = st.sampled_from(
    [
        "user",
        "assistant",
        "tool",
        "tool_call",
        "tool_result",
        "tool_use",
        "text",
        "thinking",
        "image",
        "audio",
        "[]",
        "{}",
        "0",
    ]
)
KEYS = st.sampled_from(
    [
        "role",
        "content",
        "value",
        "type",
        "text",
        "name",
        "function",
        "tool_calls",
        "weight",
        "mask",
        "train_detail",
    ]
)
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
TURNS = st.lists(
    st.builds(
        lambda role, content, rest: rest | {"role": role, "content": content},
        st.sampled_from(["user", "assistant", "tool_call", "tool"]),
        VALUES,
        st.dictionaries(KEYS, VALUES, max_size=1),
    ),
    max_size=3,
)
COLUMNS = "messages prompt completion chosen label context history tools functions loss_mask"


@given(st.dictionaries(st.sampled_from(COLUMNS.split()), TURNS | VALUES), TURNS, st.booleans())
def test_any_row_is_read_or_refused(values, turns, with_answers):
    rows = iter([Row("a:1", {"messages": turns} | values)])
    try:
        [read] = read_conversations(rows, DataConfig(train="-"), with_answers)
    except InputError as error:
        assert str(error).startswith("a:1: ")
    else:
        assert {message["role"] for message in read.messages} <= {"user", "assistant", "tool"}


ASKED = {"question": "When?", "answer": "Nine"}


@pytest.mark.parametrize(
    ("column", "value", "mapped"),
    [
        ("context", "The bus goes at nine", "input"),
        ("input", "The bus goes at nine", "input"),
        ("choices", {"label": ["A", "B"], "text": ["The bus goes at nine", "Never"]}, "input"),
        ("system_prompt", "The bus goes at nine", "system"),
        ("history", [["Hi", "The bus goes at nine"]], "history"),
    ],
)
def test_a_column_of_the_prompt_is_named_with_a_fix_that_works(
    prepare, tokenizer, column, value, mapped
):
    rows = [ASKED | {column: value}]
    for algorithm in ("sft", "grpo"):
        [said] = prepare(rows, algorithm).warnings
        assert f"'{column}' seems to belong" in said and f"columns.{mapped}={column}." in said
        fixed = prepare(rows, algorithm, columns={mapped: column})
        assert "goes at nine" in tokenizer.decode(fixed.train.examples.take([0])[0].tokens)
        assert not fixed.warnings + prepare(rows, algorithm, ignore_columns=[column]).warnings


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Read: The bus,\nat nine. When?", "context": "the bus at nine", "answer": "9"},
        {"prompt": "When? A. Nine B. Ten", "choices": ["Nine", "Ten"], "question": "When?"} | ASKED,
        {"instruction": "Do", "input": "it", "output": "Done", "text": "### Task: Do ### it Done"},
        ASKED
        | {"context": "", "id": 7, "source": "talk.mp3", "category": "travel", "file": "a.txt"},
    ],
)
def test_columns_that_are_shown_or_only_describe_the_row_pass_in_silence(prepare, row):
    assert not prepare([row]).warnings + prepare([row], "grpo").warnings


def test_audio_and_video_never_pass_in_silence(read):
    for column, value in (("audios", ["a.wav"]), ("Video", {"path": "7"}), ("file_name", "a.MP4")):
        said = read([ASKED, {"question": "Who?", "answer": "I", column: value}])[1]
        assert f"'{column.lower()}' holds audio or video in 1 row" in said
    assert "has 'audio' beside" in read([retried(assistant("a", audio={"id": "7"}))])[1]
    sound = {"type": "input_audio", "input_audio": {"data": "AAAA"}}
    for turn in (user([sound]), user(sound), {"role": "tool", "content": [sound]}):
        with pytest.raises(InputError, match="type 'input_audio'"):
            read([{"messages": [turn, assistant("a")]}])


def test_an_answer_is_trained_as_its_file_spells_it(read, saved):
    answers = ["2.50", "1e-3", "0.0000001", "[]", "{}", "0", "false", '{"cost": [0.10, 3]}']
    lines = [f'{{"prompt": "Q", "completion": {answer}}}' for answer in answers]
    assert read(saved("a.jsonl", "\n".join(lines))) == (answers, "")
    assert read(saved("a.json", f"[{', '.join(lines)}]")) == (answers, "")
    assert read([{"prompt": "Q", "completion": []}]) == (["[]"], "")
    texts, said = read([{"prompt": "Q", "completion": turns} for turns in ([assistant("a")], [])])
    assert texts == ["a"] and "Dropped 1 of 2 rows, which have no answer" in said


def test_a_reward_still_gets_a_number(prepare, saved):
    [example] = prepare(saved("a.jsonl", '{"prompt": "Q", "answer": 2.50}'), "grpo").train.examples
    assert json.dumps(example.row["answer"]) == str(example.row["answer"]) == "2.5"
    scores = Reward("exact_match").score_group(example, ["2.50", "2.5", "25"])
    assert [score.value for score in scores] == [1, 1, 0]


@given(st.from_regex(r"-?(0|[1-9][0-9]{0,20})\.[0-9]{1,20}([eE][-+]?[0-9]{1,3})?", fullmatch=True))
def test_any_number_keeps_its_spelling(number):
    assert as_text(pickle.loads(pickle.dumps(unpacked(f"[{number}]")))) == f"[{number}]"


def test_stray_quotes_do_not_swallow_rows(read, prepare, saved):
    text = 'prompt\tanswer\n"Begin\ta\nPlain\tb\nA 7"\tc\nLast\td\n'
    texts, said = read(saved("a.tsv", text))
    assert texts == list("abcd") and "a.tsv:2" in said
    prompts = prepare(saved("a.tsv", text), "grpo").train.examples
    assert [e.row["prompt"] for e in prompts] == ['"Begin', "Plain", 'A 7"', "Last"]
    # Quoting is the rule in CSV, so there it stands, with a warning.
    texts, said = read(saved("a.csv", text.replace("\t", ",")))
    assert texts == list("cd") and "look like a whole row" in said and "a.csv:2" in said


@pytest.mark.parametrize(
    ("name", "separator", "cell"),
    [("a.tsv", "\t", "if a:\n\tb()"), ("a.tsv", "\t", "One\nTwo"), ("a.csv", ",", "Hi\nSo, bye")],
)
def test_a_cell_that_spans_lines_stays_one(read, saved, name, separator, cell):
    assert read(saved(name, f'prompt{separator}answer\nQ{separator}"{cell}"\n')) == ([cell], "")


@pytest.mark.parametrize(
    "suffix", ["csv", "tsv", "txt", "jsonl", "json", "xlsx", "parquet", "csv.gz"]
)
def test_a_file_with_nothing_in_it_is_refused(prepare, saved, suffix):
    for text in ("", "\n \n", "\ufeff", ",,\n" * suffix.startswith("csv")):
        with pytest.raises(InputError, match=rf"a\.{suffix}"):
            prepare(saved(f"a.{suffix}", text))
