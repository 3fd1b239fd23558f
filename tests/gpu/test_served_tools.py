"""A small model is trained with tools, and its served adapter calls one for OpenAI's client."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import flash as api
from benchmarks.workloads import SHARE
from flash.cli.template.tools.environment import Shop
from flash.environments.episodes.tools import function_tool
from tests.gpu.test_serving import flash

pytestmark = pytest.mark.timeout(900)
TOOLS = [function_tool(Shop.price, is_method=True).schema]


@pytest.fixture(scope="module")
def shop(bench):
    folder = bench.folder / "shop"
    flash("init", "--template", "tools", folder)
    settings = (f"model={bench.small_model}", SHARE)
    flash("train", "sft", folder / "sft.yaml", *settings, "worker.backend=embedded")
    short = ("train.steps=2", "data.eval=null", f"output={folder / 'run'}")
    flash("train", "grpo", folder / "flash.yaml", *settings, "worker.backend=verl", *short)
    return folder


def first_row(shop):
    return json.loads((shop / "train.jsonl").read_text().splitlines()[0])


def look_both_prices_up(server, row, stream):
    client = openai.OpenAI(base_url=server.url, api_key="unused", max_retries=0)
    messages = [{"role": "user", "content": row["prompt"]}]

    def ask():
        fields = {"model": server.model, "tools": TOOLS, "temperature": 0, "max_tokens": 64}
        response = client.chat.completions.create(messages=messages, stream=stream, **fields)
        if stream:
            state = ChatCompletionStreamState()
            for chunk in response:
                state.handle_chunk(chunk)
            response = state.current_completion_snapshot
        print(response.choices[0])
        return response.choices[0]

    for item, price in zip(row["items"], row["prices"], strict=True):
        choice = ask()
        assert choice.finish_reason == "tool_calls" and not choice.message.content
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "price",
            {"item": item},
        )
        messages += [
            choice.message,
            {"role": "tool", "tool_call_id": call.id, "content": str(price)},
        ]
    choice = ask()
    assert choice.finish_reason == "stop" and int(choice.message.content) in row["prices"]


@pytest.mark.parametrize("backend, engine", [("verl", "vllm"), ("embedded", "transformers")])
def test_the_served_adapter_calls_its_tool(shop, backend, engine):
    values = {"worker.backend": backend, "engine.max_model_len": 1024}
    with api.Run(shop / "run").serve(values, quiet=True) as server:
        assert server.engine == engine
        for stream in (False, True):
            look_both_prices_up(server, first_row(shop), stream)


def test_chat_runs_the_tool(shop):
    row = first_row(shop)
    assert int(flash("chat", shop / "run", "-m", row["prompt"])) in row["prices"]
