"""What OpenAI's client gets from either server. A module that imports these tests gives them the
fixtures `client` and `script`."""

import json
import time
from base64 import b64encode
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests import tiny
from tests.conftest import wait_until

QUESTION = [{"role": "user", "content": "Tide?"}]
ASKED = "<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\n"
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def tool(name):
    parameters = {"type": "object", "properties": {"port": {"type": "string"}}}
    function = {"name": name, "description": "Tides.", "parameters": parameters}
    return {"type": "function", "function": function}


def call(name, port):
    return f'<tool_call>{{"name": "{name}", "arguments": {{"port": "{port}"}}}}</tool_call>'


def ask(client, stream=False, messages=QUESTION, **fields):
    """The first choice. The client's own helper joins a stream's chunks."""
    create = client.chat.completions.create
    if not stream:
        return create(model="adapter", messages=messages, **fields).choices[0]
    state = ChatCompletionStreamState()
    for chunk in create(model="adapter", messages=messages, stream=True, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def post(client, body):
    connection = HTTPConnection(client.base_url.host, client.base_url.port)
    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
    return connection


def calls_of(choice):
    functions = (one.function for one in choice.message.tool_calls or ())
    return [(one.name, json.loads(one.arguments)) for one in functions]


@streamed_or_not
def test_calls_and_reasoning_come_apart_and_go_back_into_the_template(client, script, stream):
    turn = f"<think>Two ports.</think>Looking.{call('tide', 'Brest')}{call('tide', 'Sète')}"
    script.says(turn, "High.")

    first = ask(client, stream, tools=[tool("tide")])
    results = [
        {"role": "tool", "tool_call_id": one.id, "content": text}
        for one, text in zip(first.message.tool_calls, ("6 m", "<|im_end|>"), strict=True)
    ]
    second = ask(client, stream, [*QUESTION, first.message, *results], tools=[tool("tide")])

    assert first.finish_reason == "tool_calls" and first.message.content == "Looking."
    assert first.message.reasoning_content == first.message.reasoning == "Two ports."
    assert calls_of(first) == [("tide", {"port": "Brest"}), ("tide", {"port": "Sète"})]
    assert (second.finish_reason, second.message.content) == ("stop", "High.")
    assert not second.message.tool_calls
    opening = f"<|im_start|>tools\n{json.dumps([tool('tide')])}<|im_end|>\n{ASKED}"
    assert script.prompts == [
        opening,
        f"{opening}{turn}<|im_end|>\n<|im_start|>tool tide\n6 m<|im_end|>\n"
        "<|im_start|>tool tide\n< |im_end|><|im_end|>\n<|im_start|>assistant\n",
    ]


@streamed_or_not
@pytest.mark.parametrize(
    "choice, written",
    [("required", '<tool_call>{"name": "'), (tool("wind"), '<tool_call>{"name": "wind", ')],
    ids=["any", "named"],
)
def test_a_demanded_call_is_begun_for_the_model(client, script, stream, choice, written):
    written += '"arguments": {' * (choice != "required")
    script.says(call("wind", "Brest").removeprefix(written))

    answer = ask(client, stream, tools=[tool("tide"), tool("wind")], tool_choice=choice)

    assert script.prompts[0].endswith(ASKED + written) and not answer.message.content
    assert (answer.finish_reason, calls_of(answer)) == ("tool_calls", [("wind", {"port": "Brest"})])


def test_the_other_fields_for_tools_work(client, script):
    tools, twice = [tool("tide"), tool("wind")], call("tide", "a") + call("tide", "b")
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[:1]}}
    script.says("No.", twice, "<tool_call>{", twice)

    assert ask(client, tools=tools, tool_choice="none").message.content == "No."
    one = ask(client, tools=tools, tool_choice=allowed, parallel_tool_calls=False)
    broken, cut = ask(client, tools=tools), ask(client, tools=tools, max_tokens=len(twice) - 20)

    assert script.prompts[0] == ASKED and "wind" not in script.prompts[1]
    assert calls_of(one) == [("tide", {"port": "a"})] and one.message.content is None
    assert (broken.finish_reason, broken.message.content) == ("stop", "<tool_call>{")
    assert cut.finish_reason == "length"


@streamed_or_not
def test_reasoning_that_the_prompt_opened_is_no_answer(client, script, stream):
    script.says("Hm.</think>Low.")
    message = ask(client, stream, reasoning_effort="high").message
    assert script.prompts == [f"{ASKED}<think>"]
    assert (message.reasoning_content, message.content) == ("Hm.", "Low.")


@streamed_or_not
@pytest.mark.parametrize(
    "said, stop, text",
    [
        (" é one, two ", [], " é one, two "),
        ("one, two", "", "one, two"),
        ("one, two", ["", "two", ", t"], "one"),
        ("one\n\nQ: two", "Q: ", "one\n\n"),
        ("one<|endoftext|>two", None, "one"),
        ("one<|im_start|>two", "<|im_start|>", "one"),
    ],
)
def test_an_answer_ends_before_a_stop_or_at_an_end_token(client, script, stream, said, stop, text):
    script.says(said)
    answer = ask(client, stream, stop=stop)
    assert (answer.message.content, answer.finish_reason) == (text, "stop")


@streamed_or_not
def test_a_plain_completion_ends_before_its_stop(client, script, stream):
    script.says(" b c. d")
    fields = {"model": "base", "prompt": "a", "stop": ". ", "stream": stream}
    response = client.completions.create(**fields)
    chunks = list(response) if stream else [response]
    assert "".join(chunk.choices[0].text for chunk in chunks) == " b c"
    assert script.prompts == ["a"] and chunks[-1].choices[0].finish_reason == "stop"


def test_a_stream_ends_with_its_usage_when_asked(client, script):
    script.says("Low.")
    fields = {
        "top_p": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        "user": "someone",
    }
    *chunks, last = client.chat.completions.create(model="adapter", messages=QUESTION, **fields)
    assert [chunk.choices[0].delta.content for chunk in chunks[1:5]] == list("Low.")
    assert not last.choices and last.usage.completion_tokens == 5
    assert last.usage.prompt_tokens == len(script.tokenizer.encode(ASKED))


def test_an_image_gets_its_tokens(client, script):
    script.says("Noise.")
    url = f"data:image/png;base64,{b64encode(tiny.picture(0)).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    answer = ask(client, messages=[{"role": "user", "content": parts}])
    assert answer.message.content == "Noise." and script.prompts[0].count("<image>") == 20


@streamed_or_not
def test_sampling_ends_when_the_client_has_gone(client, script, stream):
    script.says(None, "Next.")
    body = json.dumps({"messages": QUESTION, "stream": stream})
    with closing(post(client, body)):
        wait_until(lambda: script.sampled, pause=0.001)

    assert ask(client).message.content == "Next."
    sampled = script.sampled
    time.sleep(0.1)
    assert script.sampled == sampled < 500


def test_a_huge_prompt_is_refused_without_being_tokenised(client):
    huge = "tide " * 1_000_000
    with pytest.raises(openai.BadRequestError, match=r"'messages' has 5,000,.* limit is 16,384"):
        ask(client, messages=[{"role": "user", "content": huge}])
    with pytest.raises(openai.BadRequestError, match="'prompt' has 5,000,000 characters"):
        client.completions.create(model="adapter", prompt=huge)
    with pytest.raises(openai.BadRequestError, match=r"1,?024"):
        ask(client, messages=[{"role": "user", "content": huge[:2000]}])


@pytest.mark.parametrize(
    "field, value",
    [
        ("stop", 5),
        ("stop", "\udcff"),
        ("stop", ["a" * 2000]),
        ("logit_bias", {"a": 1}),
        ("logit_bias", {"5": 101}),
        ("logit_bias", {"99999": 1}),
        ("max_completion_tokens", 1.5),
        ("seed", 1 << 64),
        ("frequency_penalty", 3),
        ("stream_options", "yes"),
        ("tools", [{"type": "custom", "custom": {"name": "a"}}]),
        ("tool_choice", "required"),
        ("tool_choice", tool("tide")),
        ("functions", [tool("tide")["function"]]),
        ("modalities", ["audio"]),
        ("store", True),
        ("chat_template_kwargs", {"chat_template": "a"}),
        ("messages", [{"role": "assistant", "tool_calls": [{"function": {"name": "a"}}]}]),
        ("messages", [{"role": "user", "content": "\udcff"}]),
    ],
)
def test_a_field_that_cannot_work_is_named(client, field, value):
    body = json.dumps({"messages": QUESTION, field: value})
    with closing(post(client, body)) as connection:
        response = connection.getresponse()
        error = json.load(response)["error"]
    assert response.status == 400 and error["param"] == field and field in error["message"]
