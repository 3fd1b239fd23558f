"""Folders with Mistral's tekken.json, held against mistral-common itself."""

import json

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from flash.config.schema import RunConfig
from flash.data.prepare import prepare_data
from flash.data.tokenizer_folder import tokenizer_folder
from flash.errors import InputError
from flash.models.tokenizer import end_tokens, load_chat
from flash.teachers.token_bytes import TokenBytes
from tests import tiny
from tests.tekken import END, save_tekken

VERSIONS = ("v3", "v7", "v11", "v13")
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is [/INST] or </s> in <SPECIAL_30>? 12 é"},
    {"role": "assistant", "content": " Not [INST] there.  "},
    {"role": "user", "content": "Then\n\nthe sum?"},
    {"role": "assistant", "content": "12"},
]
TOOLS = [{"type": "function", "function": {"parameters": {"type": "object"}, "name": "add"}}]
CALL = {"id": "abcde1234", "function": {"name": "add", "arguments": '{"a":"é"}'}}
CALLING = [
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "three", "tool_call_id": "abcde1234"},
    {"role": "assistant", "content": "3"},
]


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture
def folder(tmp_path):
    save_tekken(folder := tmp_path / "model")
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    return folder


def chat_of(folder):
    return load_chat(folder, RunConfig.model_validate({"model": "m", "data": {"train": "t"}}))


def examples(folder, rows, algorithm="sft"):
    data = {"train": str(tiny.write_rows(folder.parent / "rows.jsonl", rows))}
    config = RunConfig.model_validate(
        {"model": "m", "data": data, "rollout": {"prompts_per_step": 1}}
    )
    (scratch := folder.parent / algorithm).mkdir(exist_ok=True)
    found = prepare_data(config, load_chat(folder, config), scratch, algorithm).train.examples
    return found.take(range(len(found)))


def mistrals(folder, messages, tools=None):
    is_whole = messages[-1]["role"] == "assistant"
    mode = ValidationMode.finetuning if is_whole else ValidationMode.test
    request = ChatCompletionRequest.from_openai(messages, tools)
    tokenizer = MistralTokenizer.from_file(folder / "tekken.json", mode)
    return tokenizer.encode_chat_completion(request).tokens


def trained_text(folder, example):
    return [chat_of(folder).spell(example.tokens[start:end]) for start, end in example.trained]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_conversation_has_mistral_commons_tokens(folder, version):
    save_tekken(folder, version=version)
    [whole] = examples(folder, [{"messages": TURNS}])
    [prompt] = examples(folder, [{"messages": TURNS}], "grpo")
    assert list(whole.tokens) == mistrals(folder, TURNS)
    assert list(prompt.tokens) == mistrals(folder, TURNS[:-1])
    # Version 3 moves the system prompt to the last question, so each answer has its own sequence.
    found = [text for sequence in whole.sequences for text in trained_text(folder, sequence)]
    assert found == [" Not [INST] there.</s>", "12</s>"]
    assert end_tokens(folder, chat_of(folder)) == [END]


@pytest.mark.parametrize("version", VERSIONS)
def test_tools_have_mistral_commons_tokens(folder, version):
    save_tekken(folder, version=version)
    [whole] = examples(folder, [{"messages": CALLING, "tools": TOOLS}])
    assert list(whole.tokens) == mistrals(folder, CALLING, TOOLS)
    call, answer = trained_text(folder, whole)
    assert call.startswith("[TOOL_CALLS]") and call.endswith("</s>") and answer == "3</s>"


def test_a_row_that_the_template_would_write_otherwise_is_refused(folder):
    calls = [CALL, CALL | {"id": "fghij5678"}]
    late = {"role": "tool", "content": "four", "tool_call_id": "fghij5678"}
    swapped = [CALLING[0], CALLING[1] | {"tool_calls": calls}, late, *CALLING[2:]]
    with pytest.raises(InputError, match=r"mistral-common writes 'three.* writes 'four"):
        examples(folder, [{"messages": swapped}])


def test_a_row_with_an_empty_answer_is_dropped(folder):
    rows = [{"prompt": "Hi", "completion": answer} for answer in ("", " ", "Yes")]
    [kept] = examples(folder, rows)
    assert trained_text(folder, kept) == ["Yes</s>"]


def test_a_thought_is_written_with_control_tokens(folder):
    turns = [TURNS[3], {"role": "assistant", "content": "12", "reasoning_content": "Hm."}]
    [whole] = examples(folder, [{"messages": turns}])
    assert list(whole.tokens) == mistrals(folder, turns)
    assert trained_text(folder, whole) == ["[THINK]Hm.[/THINK]12</s>"]


def test_plain_text_has_a_start_and_an_end(folder):
    core = MistralTokenizer.from_file(folder / "tekken.json").instruct_tokenizer.tokenizer
    [text] = examples(folder, [{"text": "the 12 é"}])
    assert list(text.tokens) == core.encode("the 12 é", bos=True, eos=True)


def test_a_teacher_can_read_the_tokens_bytes(folder):
    chat = chat_of(folder)
    spelling = TokenBytes(chat.tokenizer, "student")
    [tokens] = chat.encode([chat.render_prompt([TURNS[1]])])
    assert b"".join(spelling.of(token) or b"" for token in tokens) == TURNS[1]["content"].encode()


@pytest.mark.parametrize("named", [None, "LlamaTokenizerFast", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize("has_tekken", [True, False])
def test_a_tokenizer_json_and_template_are_kept_whatever_class_is_named(folder, named, has_tekken):
    expected = mistrals(folder, [{"role": "user", "content": "the 12"}])
    description = json.loads((tokenizer_folder(folder) / "tokenizer.json").read_bytes())
    if has_tekken:
        description["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": r" ?\w+"}
    else:
        (folder / "tekken.json").unlink()
    (folder / "tokenizer.json").write_text(json.dumps(description))
    template = "<s>[INST]{{ messages[0].content }}[/INST]"
    settings = {"chat_template": template} | ({"tokenizer_class": named} if named else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    chat = chat_of(folder)
    assert chat.tokenizer.chat_template == template
    assert chat.encode([chat.render_prompt([{"role": "user", "content": "the 12"}])]) == [expected]


def test_a_vision_model_without_a_processor_reads_text_alone(folder):
    (folder / "config.json").write_text('{"model_type": "mistral3", "vision_config": {}}')
    (folder.parent / "a.png").write_bytes(tiny.picture(0))
    assert examples(folder, [{"messages": TURNS}])
    with pytest.raises(InputError, match="no image processor"):
        examples(folder, [{"prompt": "What?", "completion": "Noise", "image": "a.png"}])


def test_a_broken_file_is_refused(folder):
    (folder / "tekken.json").write_text("version 1 of a pointer")
    with pytest.raises(InputError, match="git lfs pull"):
        chat_of(folder)
