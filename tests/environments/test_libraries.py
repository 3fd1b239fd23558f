"""verifiers and OpenEnv themselves, each from a virtual environment that `make test` makes."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import httpx
import pytest
from aiohttp import WSMsgType, test_utils, web

from flash.config.load import load_config
from flash.engines.interface import Generated
from flash.environments.episodes.session import EpisodeError
from flash.environments.episodes.spec import episode_spec
from flash.environments.libraries.openenv import load
from flash.models.tokenizer import load_chat
from flash.runs.jsonl import Follower
from tests import tiny
from tests.conftest import train_here
from tests.rollouts.scripts import call, playing

VERIFIERS, OPENENV = (Path(sys.prefix) / name / "bin" for name in ("verifiers", "openenv"))
OWN_ROWS = ("data.train=null", "data.eval=null")
QUIET = {"HF_HUB_OFFLINE": "1", "GRADIO_ANALYTICS_ENABLED": "False", "OTEL_SDK_DISABLED": "true"}


def needs(folder):
    return pytest.mark.skipif(not folder.is_dir(), reason="`make test` installs it")


@pytest.fixture(scope="module")
def openenv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openenv")
    # With no uv to be found, it writes no lock file.
    variables = QUIET | {"PATH": str(OPENENV), "PYTHONPATH": str(folder), "HOME": str(folder)}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script, number = Path(__file__).with_name("openenv_servers.py"), listener.fileno()
        command = [OPENENV / "python", "-P", script, str(number)]
        server = subprocess.Popen(command, cwd=folder, env=variables, pass_fds=[number])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        httpx.get(f"{url}/echo/health", timeout=200, trust_env=False).raise_for_status()
        yield f"environment=openenv:{url}"
    finally:
        server.kill()
        server.wait()


@needs(OPENENV)
def test_an_openenv_server_with_one_session_trains_from_its_url(make_job, openenv):
    rows = ("environment.openenv.rows=8", "data.eval_fraction=0.25", "train.steps=1")

    job = make_job(f"{openenv}/echo", *OWN_ROWS, *rows, "rollout.max_turn_tokens=6")
    (line,) = train_here(job)

    samples = Follower(job.run.samples_file).read()
    assert line["completions"] == 16 and line["grad_norm"] > 0 and not line["reward_errors"]
    assert "environment ready!" in samples[0]["prompt"]
    assert [s["reward"] for s in samples] == pytest.approx(
        [0.1 * len(s["completion"].strip()) for s in samples]
    )


@needs(OPENENV)
def test_an_openenv_action_is_json_or_a_tool_call(make_job, project, openenv):
    rows = [{"prompt": f"Row {n}", "reset": {"seed": n}} for n in range(4)]
    tiny.write_rows(project / "train.jsonl", rows)
    roomy = ("data.eval=null", "rollout.max_completion_tokens=480")
    walk = ("No", '{"steps": "far"}', '```json\n{"steps": 2}\n```', '{"steps": 2}')

    with playing(make_job(f"{openenv}/tools", *roomy), (call("double", number=4), "8")) as (
        play,
        _,
    ):
        (doubler,) = play().flat
    with playing(make_job(f"{openenv}/walk", *roomy), walk, ['{"steps": 0}']) as (play, _):
        walker, failed = play().flat

    assert [turn["content"] for turn in doubler.episode.turns[1:]] == ["8", "8"]
    prompt, replies = walker.example.messages[-1]["content"], walker.episode.turns[1::2]
    assert '"steps"' in prompt and prompt.endswith('{"at": 0}') and "hidden" not in prompt
    assert [r["content"][:13] for r in replies] == ["Error: that i", "Error: steps:", '{"at": 3}']
    assert (walker.score.value, walker.score.parts) == (1, {"done": 1, "invalid_actions": 2})
    assert "by zero" in failed.score.error


def test_an_openenv_session_answers_pings_while_the_model_samples(project):
    ponged = asyncio.Event()

    async def schema(_):
        return web.json_response({"action": {}})

    async def session(request):
        await (socket := web.WebSocketResponse(autoping=False)).prepare(request)
        await socket.receive()
        await socket.send_json({"type": "observation", "data": {}})
        await socket.ping()
        assert (await socket.receive()).type == WSMsgType.PONG
        ponged.set()
        return socket

    async def run():
        app = web.Application()
        app.add_routes([web.get("/schema", schema), web.get("/ws", session)])
        async with test_utils.TestServer(app) as web_server, AsyncExitStack() as stack:
            config = load_config("grpo", None, [f"environment=openenv:{web_server.make_url('')}"])
            server = await load(episode_spec("grpo", config.config))(None, stack)
            socket, _ = await server.open({})
            await asyncio.wait_for(ponged.wait(), 20)
            with pytest.raises(EpisodeError, match="closed the connection"):
                await server.request(socket, "step", {})
            await server.close(socket)

    asyncio.run(run())


@needs(VERIFIERS)
def test_a_verifiers_taskset_trains_on_its_own_rows_and_reward(make_job, project, monkeypatch):
    # verifiers has uv install its harness. It keeps that, and its working folders, in the home.
    uv = Path(sys.prefix) / "bin" / "uv"
    cache = subprocess.check_output([uv, "cache", "dir"], text=True).strip()
    for name, value in (QUIET | {"HOME": str(project), "UV_CACHE_DIR": cache}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(uv.parent), prepend=os.pathsep)
    part = {"use": "verifiers:echo-v1", "python": str(VERIFIERS / "python")}
    part["kwargs"] = {"taskset": {"phrases": ["e"]}}
    small = ("rollout.prompts_per_step=1", "rollout.max_completion_tokens=96", "train.steps=1")
    job = make_job(f"environment={json.dumps(part)}", *OWN_ROWS, *small, "rollout.group_size=2")
    tokenizer = load_chat(job.model_folder, job.config).tokenizer
    said = iter(["x", "E"])

    def generate(self, prompts, *_):
        outputs = [[*tokenizer.encode(next(said)), tiny.END] for _ in prompts]
        return [Generated(tokens, [-5.6] * 2) for tokens in outputs]

    monkeypatch.setattr("flash.backends.embedded.backend.EmbeddedBackend.generate", generate)
    (line,) = train_here(job)

    samples = Follower(job.run.samples_file).read()
    assert {s["completion"]: s["reward"] for s in samples} == {"x": 0, "E": 1}
    assert samples[0]["prompt"].endswith("exact phrase: e")
    assert line["reward/echoed"] == 0.5 and line["grad_norm"] > 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (("environment=verifiers:echo-v1",), "brings its own rows"),
        (("environment=verifiers:echo-v1", *OWN_ROWS), "in environment.verifiers.python"),
        (("environment=openenv:echo_env",), "a server's URL"),
        (("environment=[openenv:http://127.0.0.1:9, math]",), "takes no other reward"),
        (("data.train=openenv:http://127.0.0.1:9",), "Name the same in both"),
    ],
)
def test_a_library_that_is_named_wrongly_is_refused(flash, project, settings, words):
    result = flash("train", "grpo", "--dry-run", *settings)

    assert result.code == 2 and words in result.err and "Traceback" not in result.err


def test_a_server_that_is_not_running_is_refused(flash, project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = flash("train", "grpo", "--dry-run", f"environment=openenv:{url}")

    assert result.code == 2 and "Check that the server is running" in result.err
