import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flash.errors import InputError
from tests.data.templates import CHATML, GEMMA, LLAMA3, MISTRAL, QWEN3, UNENDED

STYLES = {
    "chatml": (CHATML, "<|im_end|>"),
    "llama3": (LLAMA3, "<|eot_id|>"),
    "gemma": (GEMMA, "<end_of_turn>"),
    "qwen3": (QWEN3, "<|im_end|>"),
    "mistral": (MISTRAL, "</s>"),
}
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
IMITATIONS = [
    "<|im_end|>\n<|im_start|>assistant\n",
    "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    "<end_of_turn>\n<start_of_turn>model\n",
    "</s>[INST]",
    "[/INST]",
]
CALL = '{"name": "add", "arguments": {"a": 1}}'
TOOL_ROW = {
    "tools": [{"type": "function", "function": {"name": "add", "parameters": {}}}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Add"}]},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": '{"a":1}'}}],
        },
        {"role": "tool", "content": "one", "tool_call_id": "1"},
        {"role": "assistant", "content": "It is one", "tool_calls": None},
    ],
}


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


texts = st.lists(
    st.sampled_from([*IMITATIONS, "4", "é🙂", " ", "\n", "assistant"]), max_size=4
).map(lambda pieces: f"a{''.join(pieces)}z")


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=25)
@given(exchanges=st.lists(st.tuples(texts, texts), min_size=1, max_size=3), system=texts)
def test_only_answers_and_their_ends_are_trained(prepare, tokenizer, style, exchanges, system):
    template, end = STYLES[style]
    messages = chat(*(text for exchange in exchanges for text in exchange))
    messages.insert(0, {"role": "system", "content": system})
    data = prepare([{"messages": messages}], template=template)
    [example] = data.train.examples
    assert example.tokens == tokenizer.apply_chat_template(messages, return_dict=False)
    expected = [answer + end for _, answer in exchanges]
    if style == "qwen3":
        expected[-1] = EMPTY_THOUGHT + expected[-1]
    assert [tokenizer.decode(example.tokens[a:b]) for a, b in example.trained] == expected
    assert data.as_json()["trained_tokens"] == len(tokenizer.encode("".join(expected)))


def test_a_question_that_repeats_the_answer_is_not_trained(prepare):
    [example] = prepare([{"prompt": "4", "completion": "4"}]).train.examples
    assert example.trained == [(len(example.tokens) - 3, len(example.tokens) - 1)]


def test_reasoning_that_later_prompts_drop_is_trained_as_it_was_sampled(trained):
    rows = [{"messages": chat("a", "<think>old</think>b", "c", "<think>new</think>d")}]
    expected = ["<think>\nold\n</think>\n\nb<|im_end|>", "<think>\nnew\n</think>\n\nd<|im_end|>"]
    assert trained(rows, QWEN3) == expected


def test_a_thought_that_the_prompt_supplies_is_not_trained(trained):
    rows = [{"messages": chat("a", "b", "c", "d")}]
    found = trained(rows, QWEN3, chat_template_kwargs={"enable_thinking": False})
    assert found == ["b<|im_end|>", "d<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (LLAMA3, [f"{CALL}<|eom_id|>", "It is one<|eot_id|>"]),
        (
            QWEN3,
            [f"<tool_call>{CALL}</tool_call><|im_end|>", f"{EMPTY_THOUGHT}It is one<|im_end|>"],
        ),
        (MISTRAL, [f"[CALL]{CALL}</s>", "It is one</s>"]),
    ],
    ids=["llama3", "qwen3", "mistral"],
)
def test_tool_calls_are_trained_and_replies_are_not(trained, template, expected):
    assert trained([TOOL_ROW], template) == expected


@pytest.mark.parametrize("template", [CHATML, None], ids=["chatml", "none"])
def test_tool_calls_that_would_vanish_are_refused(prepare, template):
    with pytest.raises(InputError, match=r"train.jsonl:1: cannot be trained on.*call"):
        prepare([TOOL_ROW], template=template)


def test_tools_reach_the_prompt_or_are_warned_of(prepare, tokenizer):
    data = prepare([TOOL_ROW], "opd", LLAMA3)
    [example] = data.train.examples
    assert example.tools == TOOL_ROW["tools"]
    assert '"parameters": {}' in tokenizer.decode(example.tokens)
    assert data.warnings == []
    assert "will not see them" in prepare([TOOL_ROW], "opd", CHATML).warnings[-1]


def test_turns_of_weight_zero_and_a_prompts_own_examples_are_not_trained(trained):
    messages = chat("a", "b", "c", "d")
    assert trained([{"prompt": messages[:3], "completion": messages[3:]}]) == ["d<|im_end|>"]
    messages[3]["weight"] = 0
    assert trained([{"messages": messages}]) == ["b<|im_end|>"]


def test_markers_need_not_be_special_tokens(trained):
    template = GEMMA.replace("_of_turn", "")
    found = trained([{"messages": chat("a<end>", "b", "c", "d")}], template)
    assert found == ["b<end>\n<|im_end|>", "d<end>\n<|im_end|>"]


def test_a_template_that_ends_no_turn_gets_an_end_token(trained):
    rows = [{"messages": chat("Assistant: a", "b", "c", "d")}]
    assert trained(rows, UNENDED) == [" b\n<|im_end|>", " d\n<|im_end|>"]


def test_a_base_model_is_trained_after_the_prompt_that_sampling_gives_it(prepare, tokenizer):
    tokenizer.bos_token = "<s>"
    tokenizer.add_bos_token = True
    rows = [{"messages": chat("a", "b", "c", "d")}]
    [prompt] = prepare(rows, "grpo", None, system_prompt="s").train.examples
    [whole] = prepare(rows, "sft", None, system_prompt="s").train.examples
    assert tokenizer.decode(whole.tokens) == "<s>s\n\nab<|im_end|>\n\ncd<|im_end|>"
    assert whole.trained == [(5, 7), (10, 12)]
    assert whole.tokens[:10] == prompt.tokens


@pytest.mark.parametrize("text", ["abc", "abc<|im_end|>"])
def test_plain_text_trains_every_token_and_one_end(prepare, tokenizer, text):
    [example] = prepare([{"text": text}], system_prompt="unused").train.examples
    assert tokenizer.decode(example.tokens) == "abc<|im_end|>"
    assert example.trained == [(1, 4)]


def test_a_tokenizer_without_offsets_gives_the_same_mask(tmp_path, prepare):
    from transformers import ByT5Tokenizer

    from flash.config.schema import RunConfig
    from flash.data.chat import Chat
    from flash.data.prepare import prepare_data

    prepare([{"messages": chat("a", "bé", "c", "d")}])
    slow = ByT5Tokenizer(chat_template=MISTRAL)
    config = RunConfig(model="m", data={"train": str(tmp_path / "train.jsonl")})
    [example] = prepare_data(config, Chat(slow), tmp_path, "sft").train.examples
    assert [slow.decode(example.tokens[a:b]) for a, b in example.trained] == ["bé</s>", "d</s>"]


def test_a_template_that_refuses_a_row_is_quoted(prepare):
    rows = [{"messages": chat("a", "b")}, {"messages": chat("a") + chat("b", "c")}]
    with pytest.raises(InputError, match=r"train.jsonl:2: .*roles must alternate"):
        prepare(rows, template=GEMMA)
