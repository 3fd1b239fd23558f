"""The exact text that is trained or prompted, for the rows that templates treat differently."""

import pytest

from flash.algorithms.sft import sft_batch
from flash.config.schema import RunConfig
from flash.data.chat import Chat
from flash.data.prepare import prepare_data
from flash.errors import InputError
from tests import published_templates as published
from tests import tiny
from tests.data.templates import CHATML, LLAMA3, QWEN3
from tests.data.test_masks import EMPTY_THOUGHT, chat
from tests.data.test_published_templates import CASES, FRUIT, TIDE, assistant, prepared

THOUGHTS = chat("a", "<think>old</think>b", "c", "<think>new</think>d")
OPENS_THOUGHT = QWEN3.replace("{% if enable_thinking is false %}", "<think>\n{% if false %}")
ASKED = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"


def prompt_text(prepare, tokenizer, row, template=CHATML, **data):
    prepared = prepare([row], "grpo", template, **data)
    [example] = prepared.train.examples
    return tokenizer.decode(example.tokens), " ".join(prepared.warnings)


@published.needs_templates
@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        (
            "deepseek_r1_distill",
            [FRUIT, assistant("<think>\nHm.\n</think>\n\nFig")],
            [f"Hm.\n</think>\n\nFig{'<|end▁of▁sentence|>'.replace('|', chr(0xFF5C))}"],
        ),
        (
            "gptoss",
            [FRUIT, assistant("Fig", "Hm.")],
            [
                "<|channel|>analysis<|message|>Hm.<|end|>"
                "<|start|>assistant<|channel|>final<|message|>Fig<|return|>"
            ],
        ),
        (
            "glm4moe",
            chat("a", "Fig", "b", "Nut"),
            ["\n<think></think>\nFig<|user|>", "\n<think></think>\nNut<|user|>"],
        ),
        ("laguna", [FRUIT, assistant("Fig", "Hm.")], ["\nFig\n</assistant>"]),
        ("llama3_1_v2", [FRUIT, assistant("Fig")], ["Fig<|eot_id|>"]),
    ],
)
def test_a_turn_is_written_as_its_family_samples_it(tmp_path, name, messages, expected):
    own = published.chat(name)
    example, _ = prepared(tmp_path, own, messages)
    assert [own.spell(example.tokens[a:b]) for a, b in example.trained] == expected


@published.needs_templates
def test_a_call_that_would_vanish_is_refused_but_a_resumed_run_drops_its_row(tmp_path):
    unanswered = [TIDE, assistant("", ports=["Brest", "Cork"])]
    rows = [{"messages": messages} for messages in (CASES["One turn"], unanswered)]
    config = RunConfig(model="m", data={"train": str(tiny.write_rows(tmp_path / "r.jsonl", rows))})
    with pytest.raises(InputError, match=r"r.jsonl:2: .*leaves out one of a turn's 2 calls"):
        prepare_data(config, published.chat("gptoss"), tmp_path, "sft")
    data = prepare_data(config, published.chat("gptoss"), tmp_path, "sft", is_resumed=True)
    assert len(data.train.examples) == 1 and data.train.measures.has_corrected_rows
    assert data.warnings[0].startswith("Dropped 1 row") and "2 calls" in data.warnings[0]


@published.needs_templates
def test_calls_that_are_put_apart_keep_their_own_results(tmp_path):
    question, calls, brest, cork, answer = CASES["Two calls"]
    own = published.chat("gptoss")
    example, _ = prepared(tmp_path, own, [question, calls, cork, brest, answer])
    text = own.spell(example.tokens)
    places = [text.index(word) for word in ("Brest", "5.1 units", "Cork", "3.4 units")]
    assert places == sorted(places)


def test_a_rows_sequences_count_as_one_row_and_share_its_batch(prepare):
    data = prepare([{"messages": THOUGHTS}], template=QWEN3)
    [example] = data.train.examples
    batch = sft_batch([example])
    assert [list(one.tokens) for one in batch] == [one.tokens for one in example.sequences]
    trained = sum(len(one.trained) for one in batch)
    assert len(batch) == 2 and data.as_json()["rows"] == 1
    assert data.as_json()["trained_tokens"] == trained
    assert data.as_json()["tokens"] == sum(len(one.tokens) for one in batch)


def test_the_limit_cuts_each_sequence_and_spares_rendering_the_rest(prepare, monkeypatch):
    renders, render = [], Chat.render
    monkeypatch.setattr(Chat, "render", lambda *given: renders.append(1) or render(*given))
    rows = [{"messages": THOUGHTS * 200}]
    data = prepare(rows, template=QWEN3, sections={"train": {"max_tokens": 64}})
    [example] = data.train.examples
    assert [len(one.tokens) <= 64 for one in example.sequences] == [True, True]
    assert "Truncated 1 of 1 row" in " ".join(data.warnings) and len(renders) < 60


def test_no_token_runs_on_from_the_prompt_into_the_turn(tmp_path):
    tokenizer = tiny.save_tokenizer(tmp_path, OPENS_THOUGHT, merges=[("Ċ", "Ċ")])
    tokenizer.add_tokens(["<think>", "</think>"])
    own = Chat(tokenizer)
    example, _ = prepared(tmp_path, own, chat("a", "b"))
    [(start, end)] = example.trained
    assert example.tokens[:start] == tokenizer.encode(f"{ASKED}<think>\n")
    assert example.tokens[start:end] == tokenizer.encode("\n</think>\n\nb<|im_end|>")


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
@pytest.mark.parametrize(
    ("role", "what"), [("system", "a system prompt"), ("tool", "a tool's result")]
)
def test_text_that_the_template_leaves_out_is_counted(prepare, algorithm, role, what):
    template = CHATML.replace("in messages", f"in messages if m.role != '{role}'")
    turns = [{"role": role, "content": "潮が満ちる"}, *chat("a", "b")]
    rows = [{"messages": chat("c", "d")}, *({"messages": turns, "n": n} for n in range(2))]
    found = prepare(rows, algorithm, template).warnings[0]
    assert found.startswith("In 2 rows (first: ") and "train.jsonl:2" in found and what in found


def test_text_that_the_template_quotes_is_not_missed(prepare):
    template = CHATML.replace("{{ m.content }}", "{{ m.content | tojson(ensure_ascii=true) }}")
    assert prepare([{"messages": chat('"é"\n\\n', "b\tç")}], template=template).warnings == []


@pytest.mark.parametrize(
    ("turn", "template", "warning"),
    [
        (assistant("b", "Hm."), CHATML, "has no place for it"),
        (assistant("b", "Hm."), None, "has no place for it"),
        (assistant("b<|im_end|>c"), CHATML, "a token at which generation stops"),
    ],
)
def test_what_the_model_cannot_sample_is_counted(prepare, turn, template, warning):
    assert warning in prepare([{"messages": [FRUIT, turn]}], template=template).warnings[0]


def test_an_answer_that_the_template_cuts_is_refused(prepare):
    template = CHATML.replace("{{ m.content }}", "{{ m.content.split('#')[-1] }}")
    with pytest.raises(InputError, match="leaves text out of turn 2"):
        prepare([{"messages": chat("a", "lost#kept")}], template=template)


def test_a_conversation_may_open_with_a_greeting(trained):
    rows = [{"messages": [assistant("Hi"), *chat("a", "b")]}]
    assert trained(rows) == ["Hi<|im_end|>", "b<|im_end|>"]


@pytest.mark.parametrize("first", ["", "<|begin_of_text|>"])
@pytest.mark.parametrize("end", ["", "<|eot_id|>"])
def test_a_rendered_prompt_is_not_templated_again(prepare, tokenizer, first, end):
    tokenizer.bos_token = "<|begin_of_text|>"
    plain = prepare([{"prompt": "a", "completion": "b"}], template=LLAMA3)
    [expected] = plain.train.examples
    text = tokenizer.decode(expected.tokens[1 : expected.trained[0][0]])
    rows = [{"prompt": first + text, "completion": "b" + end}]
    data = prepare(rows, template=LLAMA3)
    [example] = data.train.examples
    assert (example.tokens, example.trained) == (expected.tokens, expected.trained)
    assert len(data.warnings) == 1 and "used as it is" in data.warnings[0]
    found, warnings = prompt_text(prepare, tokenizer, rows[0], LLAMA3, system_prompt="Whisper")
    assert found == tokenizer.bos_token + text and "leaves out a system prompt" in warnings


@pytest.mark.parametrize(
    "own", [{"enable_thinking": False, "x": None}, '{"enable_thinking":false}']
)
def test_a_rows_settings_outrank_the_configs(prepare, tokenizer, own):
    rows = [{"messages": chat("a", "b"), "chat_template_kwargs": one} for one in (own, None)]
    options = {"template": QWEN3, "chat_template_kwargs": {"enable_thinking": True}}
    data = prepare(rows, "grpo", **options)
    prompts = [tokenizer.decode(example.tokens) for example in data.train.examples]
    assert prompts == [ASKED + EMPTY_THOUGHT, ASKED] and data.warnings == []
    examples = prepare(rows, "sft", **options).train.examples
    starts = [tokenizer.decode(one.tokens[: one.trained[0][0]]) for one in examples]
    assert starts == prompts


def test_a_rows_wrong_settings_are_named(prepare):
    def read(own):
        return prepare([{"prompt": "a", "chat_template_kwargs": own}], "grpo", QWEN3)

    assert "has '{think}', which the chat template" in read({"{think}": 1}).warnings[0]
    with pytest.raises(InputError, match=r"train.jsonl:1: 'chat_template_kwargs' should be an"):
        read("off")
    with pytest.raises(InputError, match="sets 'chat_template', which is not a setting"):
        read({"chat_template": "x"})


@pytest.mark.parametrize(
    ("row", "is_continued"),
    [
        ({"prompt": chat("a", "It is ")}, True),
        ({"messages": chat("a", "It is ")}, False),
        ({"messages": chat("a", "It is "), "continue_final_message": True}, True),
        ({"messages": [*chat("a"), assistant("It is ") | {"partial": True}]}, True),
        ({"prompt": [*chat("a"), assistant("It is ") | {"prefix": False}]}, False),
    ],
)
def test_a_last_turn_is_a_prefill_or_a_reference(prepare, tokenizer, row, is_continued):
    text, warnings = prompt_text(prepare, tokenizer, row)
    assert text == ASKED + "It is " * is_continued
    assert ("will continue" in warnings) == (is_continued and "prompt" in row)


@pytest.mark.parametrize("columns", [{"messages": "prompt"}, {"prompt": "dialogue"}])
def test_a_mapped_column_holds_a_reference(prepare, tokenizer, columns):
    row = dict.fromkeys(columns.values(), chat("a", "b"))
    assert prompt_text(prepare, tokenizer, row, columns=columns)[0] == ASKED


@pytest.mark.parametrize("template", [QWEN3, OPENS_THOUGHT])
def test_a_prefill_may_leave_the_reasoning_open(prepare, tokenizer, trained, template):
    row = {"prompt": chat("a", "<think>\nFirst, "), "completion": "add.\n</think>\n\n3"}
    assert prompt_text(prepare, tokenizer, row, template)[0] == f"{ASKED}<think>\nFirst, "
    assert trained([row], template) == ["add.\n</think>\n\n3<|im_end|>"]


@pytest.mark.parametrize("template", [CHATML, None])
def test_sft_trains_what_follows_a_prefill(prepare, tokenizer, template):
    row = {"prompt": chat("a", "It is"), "completion": " 3"}
    [example] = prepare([row], template=template).train.examples
    [(start, end)] = example.trained
    prompt, _ = prompt_text(prepare, tokenizer, row, template)
    assert tokenizer.decode(example.tokens[:start]) == prompt and prompt.endswith("It is")
    assert tokenizer.decode(example.tokens[start:end]) == " 3<|im_end|>"


def test_an_answer_that_a_row_holds_twice_is_trained_once(trained):
    assert trained([{"prompt": chat("a", "b"), "completion": "b"}]) == ["b<|im_end|>"]


@pytest.mark.parametrize("text", ["<|im_start|>user\na<|im_end|>\n", "<s>[INST] a [/INST]"])
def test_a_prompt_with_other_markers_is_counted(prepare, text):
    for algorithm in ("sft", "grpo"):
        [warning] = prepare([{"prompt": text, "completion": "b"}], algorithm).warnings
        assert "the template is put around it" in warning


@pytest.mark.parametrize(("space", "merge"), [(" ", ("Ġ", "b")), ("\n\n", ("Ċ", "Ċ"))])
def test_a_prompts_last_whitespace_has_the_tokens_that_it_has_in_use(tmp_path, space, merge):
    template = CHATML.replace("role }}\n", "role }}" + space).replace("ant\n", "ant" + space)
    own = Chat(tiny.save_tokenizer(tmp_path, template, merges=[merge]))
    example, _ = prepared(tmp_path, own, chat("a", "b"))
    prompt, _ = prepared(tmp_path, own, chat("a"), algorithm="grpo")
    assert example.tokens[: example.trained[0][0]] == prompt.tokens
