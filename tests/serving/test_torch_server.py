import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import httpx
import openai
import pytest
from openai.types import completion_create_params as plain
from openai.types.chat import completion_create_params as chatting

import flash as api
from flash.chat_api import fields
from flash.chat_api.prompts import PromptWriter
from flash.serving import torch_model
from flash.serving.torch_server import build_app
from tests import tiny
from tests.serving.both_servers import *  # noqa: F403
from tests.serving.both_servers import ask, call
from tests.serving.scripted import Script, listening, running, server_spec


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    return server_spec(tiny.save_vision_model(folder / "model", num_hidden_layers=1), folder)


@pytest.fixture(scope="module")
def client(spec):
    with listening(spec) as listener, running(build_app(spec), listener) as client:
        yield client


@pytest.fixture(scope="module")
def shared_script(spec):
    return Script(spec)


@pytest.fixture
def script(shared_script, monkeypatch):
    script, generate = shared_script, torch_model.ServedModel.generate

    def scripted(model, generation, *rest):
        tokens = script.answer(generation.inputs["input_ids"][0])

        def certain(logits, *_):
            logits[:, next(tokens)] = 1e4
            return logits

        monkeypatch.setattr(torch_model, "_adjusted", certain)
        return generate(model, generation, *rest)

    monkeypatch.setattr(torch_model.ServedModel, "generate", scripted)
    return script


def sampled(client, extra=None, **options):
    options = {"max_tokens": 12, "temperature": 0} | options
    return ask(client, extra_body={"return_token_ids": True, **(extra or {})}, **options).token_ids


def test_settings_that_leave_one_choice_are_greedy(client):
    greedy = sampled(client)
    for options in ({"temperature": 1e-300}, {"temperature": 2e-5}, {"temperature": 1, "top_p": 0}):
        assert sampled(client, **options) == greedy
    for extra in ({"top_k": 1}, {"min_p": 1}, {"generation_config": '{"do_sample": false}'}):
        assert sampled(client, extra, temperature=1) == greedy
    assert (
        sampled(client, temperature=1, seed=-1) == sampled(client, temperature=1, seed=-1) != greedy
    )


def test_the_bias_and_the_penalties_are_openais(client):
    first = sampled(client)[0]
    assert first not in sampled(client, logit_bias={first: -100})
    assert sampled(client, logit_bias={50: 100}) == [50] * 12
    # Token 50 is worth 99 against 90 until it has been sampled, give or take the model's own view.
    close = {"logit_bias": {50: 100, 60: 94}, "max_tokens": 20}
    assert set(sampled(client, presence_penalty=2, **close)) == {50}
    counts = Counter(sampled(client, frequency_penalty=2, **close))
    assert counts.keys() == {50, 60} and 0 < counts[50] - counts[60] < 6


def test_every_field_of_openais_is_read_refused_or_without_effect():
    chat, text = (
        kind.CompletionCreateParamsStreaming.__annotations__ for kind in (chatting, plain)
    )
    placed = {*fields.KINDS, *fields.NO_EFFECT, *fields.UNSUPPORTED, *fields.NEEDS_VLLM}
    assert {*chat, *text} - placed == {"model", "messages", "prompt"}


@pytest.mark.parametrize(
    "field, value",
    [("logprobs", 0), ("echo", True), ("suffix", "a"), ("prompt", [1]), ("tools", [])],
)
def test_a_plain_completion_names_what_it_cannot_do(client, field, value):
    with pytest.raises(openai.BadRequestError, match=f"'{field}'"):
        client.completions.create(model="adapter", prompt="a", extra_body={field: value})


def test_health_answers_while_a_prompt_is_being_written(client, monkeypatch):
    is_writing, is_healthy, write = threading.Event(), threading.Event(), PromptWriter.write

    def slowly(writer, body):
        is_writing.set()
        assert is_healthy.wait(30)
        return write(writer, body)

    monkeypatch.setattr(PromptWriter, "write", slowly)
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(sampled, client)
        assert is_writing.wait(30)
        assert httpx.get(str(client.base_url.join("/health")), trust_env=False).is_success
        is_healthy.set()
        assert answer.result()


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_while_sampling_reaches_the_client(client, monkeypatch, stream):
    def fail(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(torch_model, "_adjusted", fail)
    with pytest.raises(openai.APIError, match="could not answer: out of memory"):
        ask(client, stream)


ENVIRONMENT = '''
from flash import Environment, tool

class Harbour(Environment):
    def start(self, answer):
        self.metres = int(answer)

    @tool
    def tide(self, port: str) -> str:
        """The tide's height."""
        self.metres += 1
        return f"{self.metres} m at {port}"
'''


@pytest.fixture
def chat(client, run, flash, monkeypatch):
    server = SimpleNamespace(url=str(client.base_url))
    monkeypatch.setattr("flash.cli.chat.serving", lambda *_, **__: nullcontext(server))
    return lambda *words: flash("chat", *words)


def test_chat_runs_the_environments_tools_from_the_questions_row(chat, script, project):
    (project / "harbour.py").write_text(ENVIRONMENT)
    tide = call("tide", "Brest")
    script.says(f"<think>Ask.</think>{tide}", call("tid", "x"), "High.", tide, tide, tide, "Low.")
    words = ("-m", "Say hi 26", "-m", "/reset", "-m", "Other", "-m", "So?")

    shown = chat("environment=harbour.py", "rollout.max_turns=3", *words)

    assert shown.out.splitlines() == ["High.", "", "Low."], shown.err
    assert json.dumps("The tide's height.") in script.prompts[0]
    assert f"<think>Ask.</think>{tide}<|im_end|>\n<|im_start|>tool tide\n27 m" in script.prompts[1]
    assert "Did you mean 'tide'?" in script.prompts[2] and "25 m at Brest" in script.prompts[4]
    for said in ("Ask.", "test.jsonl:3", 'tide({"port": "Brest"}) -> 27 m', "still calling tools"):
        assert said in shown.err


def test_chat_runs_the_runs_own_copy_of_its_tools(script, chat, project, children_here):
    tools = project / "tools.py"
    tools.write_text("import os\nassert 'BROKEN' not in os.environ\ndef tide(port: str): return 6")
    api.train(
        "grpo",
        values={
            "tools.functions": ["tools.py"],
            "train.steps": 1,
            "data.eval": None,
            "output": "runs/tides",
            "rollout.max_prompt_tokens": 600,
        },
        quiet=True,
    )
    tools.write_text("def tide(port: str): return 7")
    script.says(call("tide", "a"), "Six.", "Unknown.")

    shown = chat("tides", "-m", "Tide?")
    with mock.patch.dict("os.environ", BROKEN="1"):
        without = chat("tides", "-m", "Tide?")

    assert shown.out == "Six.\n" and "-> 6" in shown.err and "tools.py" in shown.err
    assert without.out == "Unknown.\n" and "offered no tools" in without.err
    assert "does not exist" in chat("tools.functions=gone.py", "-m", "Tide?").err
