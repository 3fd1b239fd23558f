"""A Mistral folder with only tekken.json, from training to its export."""

import openai
import pytest
from flash.environments.episodes.calls import Call, parse_calls
from transformers import AutoTokenizer

from flash import api
from flash.data.chat import Chat
from flash.data.replies import ReplyReader
from flash.data.tekken import add_template, convert
from flash.environments.episodes.renderer import TurnRenderer
from tests import tiny
from tests.data.test_tekken import TURNS, assets, mistrals  # noqa: F401
from tests.tekken import END, save_tekken


@pytest.fixture
def model(project):
    folder = tiny.save_model(project / "mistral", "mistral", vocab_size=320)
    for path in (*folder.glob("tokenizer*"), folder / "chat_template.jinja"):
        path.unlink()
    save_tekken(folder, 320)
    return folder


def test_it_is_served_and_exported_with_mistral_commons_tokens(model, children_here):
    run = api.train("sft", None, {"model": model}, quiet=True)
    assert run.evaluate(measure="loss", quiet=True).verdict == "better"
    expected = mistrals(model, TURNS[:-1])
    with run.serve(quiet=True) as server, openai.OpenAI(base_url=server.url, api_key="-") as client:
        reply = client.chat.completions.create(
            model=server.model, messages=TURNS[:-1], max_tokens=2
        )
    assert reply.usage.prompt_tokens == len(expected)
    for merge in (False, True):
        exported = AutoTokenizer.from_pretrained(run.export(f"{merge}", merge=merge, quiet=True))
        assert exported.apply_chat_template(TURNS[:-1])["input_ids"] == expected


@pytest.mark.parametrize("version", ["v3", "v7", "v11", "v13"])
def test_each_versions_calls_are_read_and_answered(tmp_path, version):
    file = save_tekken(tmp_path, version=version)
    tokenizer = convert(file)
    add_template(tokenizer, file)
    chat, result = Chat(tokenizer), {"role": "tool", "tool_call_id": "abcde1234", "content": "3"}
    function = {"name": "add", "arguments": {"a": 1}}
    turn = {"role": "assistant", "tool_calls": [{"id": "abcde1234", "function": function}]}
    asked, tools = [{"role": "user", "content": "Sum?"}], [{"function": {"name": "add"}}]
    prompt, whole = chat.encode([chat.render_prompt(t) for t in (asked, [*asked, turn, result])])
    renderer, end = TurnRenderer(chat, [END]), whole.index(END) + 1

    (call,) = ReplyReader(chat).read(whole[len(prompt) : end], tools, prompt).calls

    assert call.as_message_part()["function"] == function and renderer.check_calls() == []
    assert call.id == (None if version == "v13" else "abcde1234")
    assert renderer.between_turns(END, renderer.replies([result])) == whole[end:]


def test_calls_are_found_without_their_control_tokens():
    calls = parse_calls('So.add{"a": 1}mulabcde1234{"b": "add{"}', ["add", "mul"])
    assert calls == [Call("add", {"a": 1}), Call("mul", {"b": "add{"})]
    assert parse_calls('I could write add{"a": 1} here.', ["add"]) == []
