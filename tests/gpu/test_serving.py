"""`flash eval` and `flash serve` through real vLLM. These need an NVIDIA GPU, which they share."""

import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from benchmarks.workloads import ROOT, SHARE
from tests.gpu.test_recovery import FLASH, SHORT_PASS, on_the_gpu

pytestmark = pytest.mark.timeout(900)
KEY = "benchmark-key-1"
QUESTIONS = [f"Which is larger, {a} or {b}?" for a, b in ((12, 45), (80, 37), (63, 29))]


def flash(*words):
    done = subprocess.run([*FLASH, *map(str, words)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def run(bench):
    """The first task, taught by SFT. On the embedded backend, since that starts soonest."""
    folder = bench.folder / "serving"
    flash("init", folder)
    settings = (f"model={bench.small_model}", "worker.backend=embedded", "data.eval=null")
    flash("train", "sft", folder / "flash.yaml", *settings, SHARE, f"output={folder / 'run'}")
    return folder / "run"


@pytest.fixture(scope="module")
def evaluation(run):
    """It goes on while the server starts."""
    words = ("--data", run.parent / "test.jsonl", "--samples", 4, "--json", "worker.backend=verl")
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(flash, "eval", run, *words, SHORT_PASS, "engine.agent_loop_workers=2")


@pytest.fixture(scope="module")
def server(run, evaluation):
    """The command's process, and its address."""
    log, started = run.parent / "serve.log", time.monotonic()
    words = ("--port", "0", "worker.backend=verl", "engine.max_model_len=1024")
    with log.open("w") as output:
        process = psutil.Popen(
            [*FLASH, "serve", run, *words],
            cwd=ROOT,
            env=os.environ | {"FLASH_API_KEY": KEY, "PYTHONUNBUFFERED": "1"},
            stdout=output,
            stderr=output,
        )
    try:
        while not (found := re.search(r"Serving at (\S+), with vllm", log.read_text())):
            kept = [path.read_text()[-6000:] for path in run.glob("logs/server/output.log")]
            assert process.poll() is None, "\n".join([log.read_text(), *kept])
            time.sleep(0.2)
        print(f"\nserving after {time.monotonic() - started:.0f} s")
        yield process, found[1]
    finally:
        if process.poll() is None:
            process.terminate()
            process.wait()


def test_the_served_adapter_answers_as_it_was_taught_and_the_base_does_not(server):
    client = openai.OpenAI(base_url=server[1], api_key=KEY, max_retries=0)

    def ask(model, question, **options):
        messages = [{"role": "user", "content": question}]
        return client.chat.completions.create(
            model=model, messages=messages, temperature=0, max_tokens=16, **options
        )

    assert [model.id for model in client.models.list()] == ["run", "base"]
    for question in QUESTIONS:
        own, base = (ask(name, question).choices[0].message.content for name in ("run", "base"))
        print(f"{question}  adapter: {own!r}  base: {base!r}")
        assert own.isdigit() and own in question and not base.isdigit()
        pieces = [chunk.choices[0].delta.content for chunk in ask("run", question, stream=True)]
        assert "".join(filter(None, pieces)) == own
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_stopping_frees_the_card(server):
    process, busy = server[0], on_the_gpu()
    family = process.children(recursive=True)
    holders = {member.pid for member in family} & busy
    # SIGTERM is taken as Ctrl-C, which a background job would ignore.
    process.send_signal(signal.SIGTERM)

    assert process.wait() == 130 and holders and not on_the_gpu() & holders


def test_the_evaluation_runs_on_vllm_and_finds_the_adapter_better(evaluation):
    result = json.loads(evaluation.result())
    print({key: value for key, value in result.items() if key != "examples"})

    assert (result["engine"], result["rows"], result["verdict"]) == ("vllm", 64, "better")
    assert result["baseline"]["mean"] < 0.3 and result["adapter"]["mean"] > 0.6
    assert list(result["adapter"]["pass_at_k"]) == ["1", "2", "4"]
