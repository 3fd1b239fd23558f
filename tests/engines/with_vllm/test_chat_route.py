"""`flash serve` on vLLM's real app, renderer and detokenizer. The engine's core is scripted."""

import asyncio
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import numpy as np
import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.openai import api_server
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.outputs import LogprobsLists

from flash.config.schema import EngineConfig
from flash.engines.vllm.api_server import parse_arguments
from flash.engines.vllm.serve_arguments import engine_arguments
from flash.hardware.facts import Machine
from flash.hardware.gpus import find_gpu
from flash.models.shape import build_skeleton, read_shape
from flash.plan.facts import Workload
from flash.plan.serving import plan_serving
from flash.serving.child import vllm_words
from tests import tiny
from tests.serving.both_servers import *  # noqa: F403
from tests.serving.both_servers import ASKED, QUESTION, ask, call, calls_of, tool
from tests.serving.scripted import Script, listening, running, server_spec


class Core(AsyncMock):
    def follow(self, script):
        self.script, self.live, self.has_work = script, {}, asyncio.Event()
        self.resources, self.engine_ranks_managed = Mock(engine_dead=False), [0]
        self.get_supported_tasks_async, self.shutdown = AsyncMock(return_value=["generate"]), Mock()
        return self

    def _get_child_mock(self, **options):
        return AsyncMock(**options)

    async def add_request_async(self, request):
        self.script.request, tokens = request, self.script.answer(request.prompt_token_ids)
        self.live[request.request_id] = request.sampling_params, enumerate(tokens, 1)
        self.has_work.set()

    async def abort_requests_async(self, names):
        self.live = {name: one for name, one in self.live.items() if name not in names}

    async def get_output_async(self):
        await self.has_work.wait()
        await asyncio.sleep(0.001)
        outputs = []
        for name, (params, tokens) in self.live.items():
            count, token = next(tokens)
            reason = FinishReason.LENGTH if count == params.max_tokens else None
            reason = FinishReason.STOP if token in params.all_stop_token_ids else reason
            logprobs = LogprobsLists(np.array([[token]]), np.array([[-0.5]]), np.array([1]))
            logprobs = None if params.logprobs is None else logprobs
            outputs.append(EngineCoreOutput(name, [token], logprobs, finish_reason=reason))
        await self.abort_requests_async([one.request_id for one in outputs if one.finished])
        if not self.live:
            self.has_work.clear()
        return EngineCoreOutputs(outputs=outputs)


@contextmanager
def serving(model, folder, *words):
    spec = server_spec(model, folder, list(words))
    shape, script = read_shape(build_skeleton(model, False), "tiny"), Script(spec)
    load = Workload(1, 1, 64, 0, spec.adapter.rank, spec.adapter.parameters)
    settings = plan_serving(shape, load, Machine(find_gpu("h100")), EngineConfig())
    spec = replace(
        spec,
        engine=engine_arguments(model, shape, settings, adapter=spec.adapter),
        adapter=replace(spec.adapter, init_from=str(folder)),
    )
    with listening(spec) as listener, pytest.MonkeyPatch.context() as patch:
        patch.setattr(EngineCoreClient, "make_async_mp_client", lambda **_: Core().follow(script))
        patch.setenv("VLLM_MM_HASHER_ALGORITHM", "sha256")
        args = parse_arguments(vllm_words(spec))
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
        app = api_server.build_app(args, ("generate",), config.model_config)

        async def start():
            engine = AsyncLLM.from_vllm_config(config, disable_log_stats=True)
            await api_server.init_app_state(engine, app.state, args, ("generate",))

        with running(app, listener, start) as client:
            yield client, script


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with serving(tiny.save_vision_model(folder / "model"), folder) as both:
        yield both


@pytest.fixture
def client(served):
    return served[0]


@pytest.fixture
def script(served):
    return served[1]


def test_vllms_own_fields_still_work(client, script):
    script.says(call("tide", "a"), "No.")
    fields = {"n": 2, "logprobs": True, "tools": [tool("tide")], "logit_bias": {5: 1}}
    extra = {"repetition_penalty": 1.5, "cache_salt": "salt", "return_token_ids": True}

    first, second = client.chat.completions.create(
        model="adapter", messages=QUESTION, extra_body=extra, **fields
    ).choices

    assert calls_of(first) == [("tide", {"port": "a"})] and second.message.content == "No."
    assert [one.token for one in second.logprobs.content] == [*"No.", "<|im_end|>"]
    assert second.token_ids == script.tokenizer.encode("No.<|im_end|>")
    request = script.request
    assert (request.lora_request.lora_name, request.cache_salt) == ("adapter", "salt")
    assert request.sampling_params.repetition_penalty == 1.5
    assert request.sampling_params.logit_bias == {5: 1}


def test_an_answer_held_to_a_schema_is_never_reasoning(client, script, monkeypatch):
    # It imports each of vLLM's grammar libraries.
    monkeypatch.setattr("vllm.SamplingParams._validate_structured_outputs", lambda *_: None)
    script.says("{}")
    fields = {"reasoning_effort": "high", "response_format": {"type": "json_object"}}
    assert ask(client, **fields).message.content == "{}"
    assert script.request.sampling_params.structured_outputs.json_object


def test_a_field_that_steers_vllms_rendering_is_left_to_vllm(client, script):
    script.says("w.")
    extra = {"continue_final_message": True, "add_generation_prompt": False, "echo": True}
    begun = [*QUESTION, {"role": "assistant", "content": "Lo"}]
    assert ask(client, messages=begun, extra_body=extra).message.content == "Low."
    assert script.prompts == [f"{ASKED}Lo"]


def test_a_parser_of_the_users_choice_reads_the_calls(tmp_path):
    words = ("--enable-auto-tool-choice", "--tool-call-parser", "pythonic")
    with serving(tiny.save_model(tmp_path / "model"), tmp_path, *words) as (client, script):
        script.says('[tide(port="a")]')
        answer = ask(client, tools=[tool("tide")])
    assert calls_of(answer) == [("tide", {"port": "a"})]
    assert answer.message.tool_calls[0].id.startswith("chatcmpl-tool")


def test_gpt_oss_is_served_with_its_template_and_without_harmony(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm.entrypoints.openai.parser.harmony_utils.get_encoding", None)
    monkeypatch.setitem(tiny.FAMILIES, "gpt_oss", {"num_local_experts": 4, "rope_parameters": None})
    model = tiny.save_model(tmp_path / "model", "gpt_oss")
    with serving(model, tmp_path) as (client, script):
        script.says(
            "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant to=functions.tide"
            '<|channel|>commentary json<|message|>{"port": "a"}'
        )
        answer = ask(client, True, tools=[tool("tide")])
    assert calls_of(answer) == [("tide", {"port": "a"})] and answer.message.reasoning == "Ask."
    assert script.prompts[0].endswith(ASKED)
