"""A Mistral folder with only tekken.json, from training to its export."""

import openai
import pytest
from flash.environments.episodes.calls import Call, parse_calls
from transformers import AutoTokenizer

from flash import api
from tests import tiny
from tests.data.test_tekken import TURNS, assets, mistrals  # noqa: F401
from tests.tekken import save_tekken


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


def test_calls_are_found_without_their_control_tokens():
    calls = parse_calls('So.add{"a": 1}mulabcde1234{"b": "add{"}', ["add", "mul"])
    assert calls == [Call("add", {"a": 1}), Call("mul", {"b": "add{"})]
    assert parse_calls('I could write add{"a": 1} here.', ["add"]) == []
