"""Every published template trains what its model must sample, or refuses the row with the cause.

The expected prompts come from transformers alone, and the end tokens from each family's config.
"""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from flash.config.schema import RunConfig
from flash.data.prepare import prepare_data
from flash.errors import InputError
from flash.models.tokenizer import end_tokens
from tests import published_templates as published
from tests import tiny

pytestmark = published.needs_templates
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": PORT}}
]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, reasoning=None, ports=()):
    turn = {"role": "assistant", "content": text}
    calls = [
        {"id": port[:4] + "00001", "type": "function"}
        | {"function": {"name": "tide", "arguments": {"port": port}}}
        for port in ports
    ]
    extras = {"reasoning_content": reasoning, "tool_calls": calls}
    return turn | {key: value for key, value in extras.items() if value}


def result(port, text):
    return {"role": "tool", "tool_call_id": port[:4] + "00001", "name": "tide", "content": text}


FRUIT, NUT, TIDE = user("Name a fruit?"), user("And a nut?"), user("How high is it?")
CASES = {
    "One turn": [FRUIT, assistant("Quince.")],
    "Several turns": [FRUIT, assistant("Quince."), NUT, assistant("Hazel.")] * 2,
    "A system prompt": [{"role": "system", "content": "Whisper."}, FRUIT, assistant("Quince.")],
    "Reasoning": [FRUIT, assistant("Quince.", "Not pears."), NUT, assistant("Hazel.", "Not oak.")],
    "One call": [
        *(TIDE, assistant("", ports=["Brest"]), result("Brest", "5.1 units")),
        assistant("High."),
    ],
    "Two calls": [
        *(TIDE, assistant("", ports=["Brest", "Cork"])),
        *(result("Brest", "5.1 units"), result("Cork", "3.4 units"), assistant("High.")),
    ],
}
# What these families need for thinking to be on, and where their templates read it.
THINKING = {"enable_thinking": True, "thinking": True}
READS_THINKING = ("gptoss", "lfm2_2_5")
ONE_CALL_A_TURN = ("gptoss", "llama3_1", "llama3_2")
NO_CALLS = re.compile(
    r"cohere2?|gemma3?|idefics.|lfm2(_v3)?|llama3(_1_v2)?|llava.*|mistral(_v.)?|olmo3_think.*|phi.*"
    r"|qwen2(_base|_5_vl)?|smol.*"
)
# These write a call only beside a second one: they never close a turn that has just one.
UNCLOSED_CALL = ("deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3")
NO_SYSTEM = ("gemma", "mistral_v3")


def is_refused(name, case):
    if case == "A system prompt":
        return name in NO_SYSTEM
    is_unclosed = case == "One call" and name in UNCLOSED_CALL
    return is_unclosed or ("call" in case and bool(NO_CALLS.fullmatch(name)))


def rendered(name, messages, tools=None, prompt=True, **settings):
    """Straight from transformers, with each family's messages in the shape that it documents."""
    shaped = []
    for message in json.loads(json.dumps(messages)):
        if name.startswith(READS_THINKING) and "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        if name.startswith(("deepseekv3", "deepseek_r1")) and "tool_calls" in message:
            message["content"] = None if name in UNCLOSED_CALL else ""
            for call in message["tool_calls"]:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        if name.startswith(("idefics", "llava", "smolvlm")):
            message["content"] = [{"type": "text", "text": message["content"]}]
        shaped.append(message)
    return published.tokenizer(name).apply_chat_template(
        shaped, tools, add_generation_prompt=prompt, tokenize=False, **settings
    )


def prepared(folder, chat, messages, tools=None, algorithm="sft"):
    rows = tiny.write_rows(folder / "rows.jsonl", [{"messages": messages, "tools": tools}])
    rollout = {"prompts_per_step": 1, "max_prompt_tokens": 8192}
    limits = {"train": {"max_tokens": 8192}, "rollout": rollout}
    config = RunConfig.model_validate({"model": "m", "data": {"train": str(rows)}} | limits)
    data = prepare_data(config, chat, folder, algorithm)
    [example] = data.train.examples
    return example, " ".join(data.warnings)


def check(name, example, warnings, messages, ends, tools=None, **settings):
    """Returns whether reasoning was left out, which needs a warning."""
    tokenizer, lost = published.tokenizer(name), False
    turns = [(one.tokens[:a], one.tokens[a:b]) for one in example.sequences for a, b in one.trained]
    numbers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    for number, (prompt, sampled) in zip(numbers, turns, strict=True):
        turn, before = messages[number], messages[:number]
        expected, text = rendered(name, before, tools, **settings), tokenizer.decode(sampled)
        assert prompt == tokenizer.encode(expected, add_special_tokens=False)
        assert [token in ends for token in sampled] == [False] * (len(sampled) - 1) + [True]
        others = [message["content"] for message in messages if message["role"] != "assistant"]
        assert not any(other in text for other in others)
        assert all(m["content"] in expected for m in before)
        assert turn["content"] in text
        for call in turn.get("tool_calls", ()):
            assert "tide" in text and call["function"]["arguments"]["port"] in text
        if (reasoning := turn.get("reasoning_content", "")) not in text:
            assert "the reasoning is not trained" in warnings
            lost = True
        elif reasoning:
            assert text.index(reasoning) < text.index(turn["content"])
        # Whoever opens the reasoning, it is closed once, before the answer.
        opened = expected.rstrip().endswith("<think>") + text.count("<think>")
        assert opened == text.count("</think>") <= 1
        # Where the template's own rendering goes on from the prompt, it has the same words.
        own = rendered(name, [*before, turn], tools, prompt=False, **settings)
        if own.startswith(expected) and reasoning in own:
            body = _without_empty_thought(tokenizer.decode(sampled[:-1]))
            assert _without_empty_thought(own.removeprefix(expected)).startswith(body)
    return lost


def _without_empty_thought(text):
    return re.sub(r"<think>\s*</think>\s*", "", text)


def with_calls_apart(messages):
    question, _, first, second, answer = messages
    brest, cork = (assistant("", ports=[port]) for port in ("Brest", "Cork"))
    return [question, brest, first, cork, second, answer]


@pytest.mark.parametrize("name", published.NAMES)
def test_each_case_is_trained_as_sampled_or_refused(tmp_path, name):
    chat = published.chat(name)
    ends = end_tokens(published.save_config(tmp_path, name), chat)
    # A base model's config lacks the token with which its template ends a turn.
    extra = chat.tokenizer.convert_tokens_to_ids(["<|im_end|>"] * name.endswith("_base"))
    assert set(ends) == {*published.end_ids(name), *extra}
    for case, messages in CASES.items():
        tools = TOOLS if "call" in case else None
        if is_refused(name, case):
            cause = r"tool calls|leaves out .*call|no end for turn 2|(?i:system role)|alternate"
            with pytest.raises(InputError, match=rf"(?s)rows.jsonl:1: .*({cause})"):
                prepared(tmp_path, chat, messages, tools)
            continue
        example, warnings = prepared(tmp_path, chat, messages, tools)
        if case == "Two calls" and name in ONE_CALL_A_TURN:
            assert "became a turn of its own" in warnings
            messages = with_calls_apart(messages)
        check(name, example, warnings, messages, ends, tools)
        assert bool(example.earlier) == ("rewrites earlier turns" in warnings)
        assert "leaves out" not in warnings and "generation stops" not in warnings


@pytest.mark.parametrize("name", published.NAMES)
def test_with_thinking_on_every_spelling_of_reasoning_is_trained_alike(tmp_path, name):
    chat, messages = published.chat(name, **THINKING), CASES["Reasoning"]
    ends = end_tokens(published.save_config(tmp_path, name), chat)
    example, warnings = prepared(tmp_path, chat, messages)
    is_lost = check(name, example, warnings, messages, ends, **THINKING)
    assert is_lost == (not knows_reasoning(name))
    inline = assistant("<think>\nNot oak.\n</think>\n\nHazel.")
    spellings = [assistant("Hazel.") | {key: "Not oak."} for key in ("reasoning", "thinking")]
    for turn in (*spellings, inline):
        other, warnings = prepared(tmp_path, chat, [*messages[:-1], turn])
        start, end = other.trained[-1]
        if turn is inline:
            assert re.search(r"(?s)Not oak\..+Hazel\.", chat.spell(other.tokens[start:end]))
        else:
            assert other.tokens == example.tokens


def knows_reasoning(name):
    """By the template's source, of which Flash asks only whether it has `<think>` tags."""
    words = r"think>|\[THINK\]|reasoning_content|message\.thinking"
    return bool(re.search(words, published.template(name)))


@pytest.mark.parametrize("name", published.NAMES)
def test_a_prefill_is_the_start_of_what_sft_trains(tmp_path, name):
    chat = published.chat(name)
    whole, _ = prepared(tmp_path, chat, [FRUIT, assistant("It is quince.")])
    begun = [FRUIT, assistant("It is ") | {"prefix": True}]
    prompt, _ = prepared(tmp_path, chat, begun, algorithm="grpo")
    assert chat.spell(prompt.tokens) == chat.spell(whole.tokens).partition("quince")[0]


def test_only_what_a_template_cannot_write_is_refused():
    for name in published.NAMES:
        for case in filter(lambda case: is_refused(name, case), CASES):
            messages = CASES[case]
            try:
                text = rendered(name, messages[:3], TOOLS if "call" in case else None, False)
            except Exception:
                continue
            call = text.partition("Brest")[2].partition("5.1 units")[0]
            assert not any(end in call for end in published.end_markers(name)), (name, case)


def test_the_manual_has_the_counts():
    refused = Counter(case for n in published.NAMES for case in CASES if is_refused(n, case))
    manual = (Path(__file__).parents[2] / "docs/templates.md").read_text()
    assert len(published.NAMES) == 108
    for case in CASES:
        warned = sum(not knows_reasoning(n) for n in published.NAMES) * (case == "Reasoning")
        assert f"| {case} | {108 - refused[case] - warned} | {warned} | {refused[case]} |" in manual
