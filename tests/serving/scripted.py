"""A server in a thread, whose model says what a test tells it to."""

import socket
import threading
from contextlib import contextmanager
from itertools import chain, repeat

import openai
import pytest
import uvicorn

from flash.config.schema import LoraConfig, RunConfig
from flash.models.lora import resolve_adapter
from flash.models.shape import build_skeleton
from flash.runs.directory import RunDirectory
from flash.serving.gate import ADDRESS_VARIABLE
from flash.serving.sockets import address_of
from flash.serving.spec import SPEC_VARIABLE, ServerSpec
from tests import tiny

TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ ' ' + m.name if m.name }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
CONTEXT = 1024
OTHER_END = 0
"""An end token of training's that the model's own configs do not name."""


class Script:
    def __init__(self, spec):
        self.tokenizer = spec.load_chat().tokenizer
        self.prompts, self.sampled, self._answers = [], 0, []

    def says(self, *texts):
        """One text for each request to come. None is an answer without end."""
        self.prompts, self.sampled, self._answers = [], 0, list(texts)

    def answer(self, prompt):
        self.prompts.append(self.tokenizer.decode(prompt))
        text = self._answers.pop(0)
        tokens = self.tokenizer.encode("a" if text is None else text)
        for token in repeat(*tokens) if text is None else chain(tokens, repeat(tiny.END)):
            self.sampled += 1
            yield token


def server_spec(model, folder, extra_words=None):
    directory = RunDirectory(folder)
    directory.events_file.parent.mkdir(parents=True, exist_ok=True)
    return ServerSpec(
        name="adapter",
        host="127.0.0.1",
        port=0,
        config=RunConfig(model=str(model), data={"train": "rows"}),
        model_folder=model,
        adapter=resolve_adapter(build_skeleton(model, False), LoraConfig(rank=8)),
        has_vision=(model / "preprocessor_config.json").exists(),
        vocab_size=tiny.VOCAB,
        end_tokens=[OTHER_END, tiny.END],
        context=CONTEXT,
        template=TEMPLATE,  # The run's, in place of the model's own.
        engine={"device": "cpu", "dtype": "float32"},
        extra_words=extra_words,
        directory=directory,
    )


@contextmanager
def listening(spec):
    """The socket for a server, with the environment that its process would have."""
    spec.save(path := spec.directory.path / "spec")
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        patch.setenv(SPEC_VARIABLE, str(path))
        patch.setenv(ADDRESS_VARIABLE, address_of(listener))
        yield listener


@contextmanager
def running(app, listener, before=None):
    """Gives OpenAI's client. `before` is awaited in the server's loop."""

    class Server(uvicorn.Server):
        async def startup(self, sockets=None):
            try:
                if before:
                    await before()
                await super().startup(sockets)
            finally:
                has_started.set()

    has_started, url = threading.Event(), address_of(listener)
    server = Server(uvicorn.Config(app, log_level="warning", lifespan="on"))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        assert has_started.wait() and server.started
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=http) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()
