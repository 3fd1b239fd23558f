"""What a published template writes, the reader reads back."""

import json
import random
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flash.data.dialect import shared_length
from flash.data.replies import Reply, ToolCall, reader_of
from tests import published_templates as published

pytestmark = published.needs_templates

KINDS = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "rows": {"type": "array", "items": {"type": "string"}},
    "options": {"type": "object", "properties": {}},
}
PROPERTIES = {name: kind | {"description": "Some."} for name, kind in KINDS.items()}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {"type": "object", "properties": PROPERTIES},
        },
    }
    for name in ("tide", "moon_phase")
]
ASKED = [{"role": "user", "content": "When?"}]
TYPED = {"text": "007", "count": -3, "ratio": 1e-7, "flag": False, "rows": ["a", "1"]}
CALLS = [ToolCall("tide", TYPED | {"options": {"k": [True, None]}}), ToolCall("moon_phase")]
WRITE_NO_CALLS = (
    *("cohere", "cohere2", "gemma", "gemma3", "idefics2", "idefics3", "lfm2", "lfm2_v3", "llama3"),
    *("llama3_1_v2", "llava_next", "mistral", "mistral_v2", "mistral_v3", "olmo3_think"),
    *("olmo3_think_v2", "olmo3_think_v3", "phi3", "phi3_5", "phi4", "phi4_mini"),
    *("phi4_mini_reasoning", "qwen2", "qwen2_5_vl", "qwen2_base", "smollm2", "smolvlm"),
    "smolvlm_v2",
)
CALLERS = [name for name in published.NAMES if name not in WRITE_NO_CALLS]
ONE_CALL_A_TURN = ("gptoss", "llama3_1", "llama3_2")
ESCAPE_NOTHING = ("lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2")
ONE_OF_EACH_FORM = (
    *("deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "gemma4", "glm4moe", "glm5", "gptoss"),
    *("inkling", "lfm2_2_5", "lfm2_2_5_vl_v2", "lfm2_2_5_v4", "llama3_1", "mistral_medium_3_5"),
    *("muse_spark", "olmo3_instruct", "qwen3", "qwen3_5_think", "qwen3_coder_v2"),
)
chat_of = cache(published.chat)


def ends_of(name):
    """A base model's generation config lacks the token with which its template ends a turn."""
    own = chat_of(name).encode(["<|im_end|>"])[0] if name.endswith("_base") else []
    return published.end_ids(name) + own


def calling(calls):
    parts = [call.as_message_part() | {"id": f"call0000{n}"} for n, call in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": parts}


def written(name, turn):
    """The tokens before the turn, and its own up to where generation stops."""
    chat, ends = chat_of(name), ends_of(name)
    texts = [chat.render_prompt(ASKED, TOOLS), chat.render([*ASKED, turn], TOOLS)]
    prompt, whole = chat.encode(texts)
    start = shared_length(prompt, whole)
    stop = next((n for n in range(start, len(whole)) if whole[n] in ends), len(whole))
    return whole[:start], whole[start:stop]


def read(name, text, tools=TOOLS, prompt=None):
    chat = chat_of(name)
    before, tokens = chat.encode([prompt or chat.render_prompt(ASKED), text])
    return reader_of(chat).read(tokens, tools, before)


def assert_streams(name, tokens, prompt, tools=TOOLS):
    reader = reader_of(chat_of(name))
    steps = [reader.read(tokens[:n], tools, prompt[-30:], True) for n in range(len(tokens) + 1)]
    steps.append(reader.read(tokens, tools, prompt[-30:]))
    for early, late in pairwise(steps):
        assert late.content.startswith(early.content) and not early.calls
        assert (late.reasoning or "").startswith(early.reasoning or "")
    return steps[-2]


@pytest.mark.parametrize("name", CALLERS)
def test_one_or_several_calls_are_read_back_with_their_types(name):
    for calls in [CALLS[:1], CALLS[1:]] + [CALLS] * (name not in ONE_CALL_A_TURN):
        prompt, tokens = written(name, calling(calls))
        reply = reader_of(chat_of(name)).read(tokens, TOOLS, prompt)

        assert reply == Reply("", None, calls)
        assert json.dumps(reply.calls[0].arguments, sort_keys=True) == json.dumps(
            calls[0].arguments, sort_keys=True
        )


@pytest.mark.parametrize("name", published.NAMES)
def test_the_answer_and_the_reasoning_come_apart_also_while_they_grow(name):
    thought, answer = "If a < b,\nthen [é].", "At <b>noon</b> 🌊."
    fields = dict.fromkeys(("reasoning_content", "thinking"), thought)
    prompt, tokens = written(name, {"role": "assistant", "content": answer} | fields)
    is_shown = thought in chat_of(name).tokenizer.decode(tokens)

    reply = reader_of(chat_of(name)).read(tokens, TOOLS, prompt)

    assert (reply.content.strip(), reply.reasoning) == (answer, thought if is_shown else None)
    if name in (*ONE_OF_EACH_FORM, "gemma4_v10"):
        assert assert_streams(name, tokens, prompt).content == reply.content.rstrip()


@pytest.mark.parametrize("name", ONE_OF_EACH_FORM)
def test_no_piece_of_a_call_is_streamed_as_text(name):
    prompt, tokens = written(name, calling([ToolCall("tide", {"text": "a"})]))

    assert assert_streams(name, tokens, prompt) == Reply("")


AWKWARD = [
    *("", " ", "\n", "\t", "'", '"', "\\", "\\n", "{", "}", "[", "]", "(", ")", ",", ":", "=", "<"),
    *(">", "&amp;", "7", "1.50", "true", "None", "null", "é", "🌊", "```", "x", "</think>"),
    *("<think>", "<tool_call>", "</tool_call>", "</parameter>x", "</arg_value>x", "tide("),
]


def awkward_value(chance, pieces, depth=0):
    kind = chance.randrange(6 if depth < 2 else 4)
    if kind < 2:
        return "".join(chance.choices(pieces, k=chance.randrange(5)))
    if kind < 4:
        return chance.choice([True, False, None, 0, -12, 2**70, 0.5, -1e30])
    values = [awkward_value(chance, pieces, depth + 1) for _ in range(chance.randrange(3))]
    return values if kind == 4 else dict(zip(("a b", "é-1"), values, strict=False))


@pytest.mark.parametrize("name", ONE_OF_EACH_FORM)
def test_awkward_values_are_read_back(name):
    chance = random.Random(name)
    # There, an escape that a model writes cannot be told from a backslash that the template wrote.
    pieces = [piece for piece in AWKWARD if name not in ESCAPE_NOTHING or "\\" not in piece]
    for _ in range(25):
        calls = [
            ToolCall(
                "tide",
                {
                    "text": "".join(chance.choices(pieces, k=chance.randrange(6))),
                    "rows": [awkward_value(chance, pieces)],
                    "options": {"k": awkward_value(chance, pieces)},
                },
            )
            for _ in range(1 if name in ONE_CALL_A_TURN else chance.randint(1, 3))
        ]
        prompt, tokens = written(name, calling(calls))

        assert reader_of(chat_of(name)).read(tokens, TOOLS, prompt).calls == calls


@pytest.mark.parametrize("name", ONE_OF_EACH_FORM)
def test_a_call_that_is_cut_short_is_never_taken_for_an_answer(name):
    prompt, tokens = written(name, calling([ToolCall("tide", {"text": "Brest"})]))
    reader, spell = reader_of(chat_of(name)), chat_of(name).tokenizer.decode
    cut = next(n for n in range(len(tokens)) if spell(tokens[:n]).endswith("Bre"))

    reply = reader.read(tokens[:cut], TOOLS, prompt)

    assert [bool(call.problem) for call in reply.calls] == [True]
    assert reply.content.endswith("Bre")


BREST = [ToolCall("tide", {"text": "Brest"})]
JSON = '{"name": "tide", "arguments": {"text": "Brest"}}'


@pytest.mark.parametrize(
    ("name", "text", "reply"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>I look.<|end|><|start|>assistant<|channel|>commentary to=functions.tide "
            '<|constrain|>json<|message|>{"text":"Brest"}<|call|>',
            Reply("I look.", "Hm.", BREST),
        ),
        ("gptoss", "<|channel|>analysis<|message|>So far", Reply("", "So far")),
        ("gptoss", "No header.", Reply("No header.")),
        ("llama3_1", f"<|python_tag|>{JSON}; {JSON}<|eom_id|>", Reply("", None, BREST * 2)),
        ("llama3_1", '<|python_tag|>tide.call(text="Brest")', Reply("", None, BREST)),
        ("llama3_1", '<function=tide>{"text": "Brest"}</function>', Reply("", None, BREST)),
        ("llama3_2", '[tide(text="Brest")]', Reply("", None, BREST)),
        ("llama3_2", '{"name": "Ada", "age": 36}', Reply('{"name": "Ada", "age": 36}')),
        ("phi4_mini", f"<|tool|>[{JSON}]<|end|>", Reply("", None, BREST)),
        ("llama3_2", "[sin(x), 2]", Reply("[sin(x), 2]")),
        ("mistral_medium_3_5", f"So. [TOOL_CALLS] [{JSON}]", Reply("So.", None, BREST)),
        (
            "mistral_medium_3_5",
            '[TOOL_CALLS]tide[CALL_ID]abcde1234[ARGS]{"text": "Brest"}',
            Reply("", None, [ToolCall("tide", {"text": "Brest"}, id="abcde1234")]),
        ),
        ("qwen3", f"A.\n<tool_call>{JSON}</tool_call>\nB.", Reply("A.\n\nB.", None, BREST)),
        (
            "qwen3",
            f"<think><tool_call>{JSON}</tool_call></think>No.",
            Reply("No.", f"<tool_call>{JSON}</tool_call>"),
        ),
        ("qwen3", " Write <think> first.\n", Reply(" Write <think> first.\n")),
        ("qwen3_5_think", f"Hm.\n<tool_call>{JSON}</tool_call>", Reply("", "Hm.", BREST)),
        (
            "qwen3_5_think",
            f"<tool_call>{JSON}</tool_call> or",
            Reply("", f"<tool_call>{JSON}</tool_call> or"),
        ),
        (
            "qwen3_coder",
            "<function=tide>\n<parameter=text>\nBrest\n</parameter>\n</function>\n</tool_call>",
            Reply("", None, BREST),
        ),
    ],
)
def test_what_models_write_beyond_their_templates_is_read(name, text, reply):
    assert read(name, text) == reply


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "tide", "arguments": {"ratio": NaN}}</tool_call>',
        '<tool_call>{"name": "tide", "arguments": {"text": "\\ud800"}}</tool_call>',
        "<tool_call>[]</tool_call>",
        "<tool_call>" + "[" * 5000,
        "<tool_call><function=tide><parameter=text>a<parameter=count>1</parameter></function>",
        "<tool_call>tide<arg_key>text</arg_key>Brest</tool_call>",
        "<function_calls>tide('Brest')</function_calls>",
        "<function_calls>tide(text=open('x'))</function_calls>",
        "<|python_tag|>import os",
        "{'name': 'tide', 'parameters': {}}",
    ],
)
def test_a_malformed_call_has_a_problem_and_stays_in_the_text(text):
    reply = read("qwen3", text)

    assert [call.problem[:8] for call in reply.calls] == ["the call"]
    assert reply.content == text


def test_without_tools_a_call_is_text():
    text = f"Write  <tool_call>\n{JSON}\n</tool_call>  to call."

    assert read("qwen3", text, None) == Reply(text)


def test_the_prompt_says_whether_the_reasoning_has_begun():
    asked = chat_of("qwen3").render_prompt([{"role": "user", "content": "Use\n<think>"}])

    assert read("qwen3", "Yes.", prompt=asked) == Reply("Yes.")
    assert read("qwen3", "so.</think>Yes.", prompt=f"{asked}<think>\nAnd ") == Reply("Yes.", "so.")


def test_a_prefilled_answer_keeps_the_space_that_follows_it():
    begun = {"role": "assistant", "content": "At", "prefix": True}
    prompt = chat_of("gptoss").render_prompt([*ASKED, begun])

    assert read("gptoss", " noon.<|return|>", prompt=prompt) == Reply(" noon.")


PIECES = [
    *("<|start|>", "assistant", " to=", "functions.tide", "self", "<|channel|>", "analysis", "x"),
    *("<|message|>", "<|end|>", "<|call|>", "<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("<function=f>", "[TOOL_CALLS]", "<|tool_call>", "<|channel>", "thought", "<channel|>", " "),
    *("<｜tool▁call▁begin｜>", "<function_calls>", "<|plugin|>", "\n", "{", "[", '"', "<", "é"),
    JSON,
]


@settings(max_examples=50)
@given(
    st.lists(st.sampled_from(PIECES), max_size=6),
    st.sampled_from(["gptoss", "qwen3", "qwen3_5_think", "gemma4"]),
    st.sampled_from([TOOLS, None]),
)
def test_any_text_is_read_and_what_was_streamed_stands(pieces, name, tools):
    prompt, tokens = chat_of(name).encode([chat_of(name).render_prompt(ASKED), "".join(pieces)])

    assert_streams(name, tokens, prompt, tools)
