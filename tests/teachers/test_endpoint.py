import asyncio
import logging
import socket
import time
import traceback
from contextlib import ExitStack
from email.utils import formatdate

import numpy as np
import pytest

from flash.errors import InputError, RunError
from flash.teachers.endpoint import EndpointTeacher
from flash.teachers.scoring import IMPOSSIBLE, Request
from flash.teachers.waits import waits
from tests.teachers import tokenizer_kinds as kinds
from tests.teachers.server import MODEL, Fault, TeacherServer

REQUEST = Request([1, 40, 41, 42, 2], 2)
KEY = "plum-4-orchard"
# Nothing in this name marks its value as a secret.
VARIABLE = "TEACHER_PASS"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.002)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture
def server(tiny_model):
    server = TeacherServer(tiny_model)
    with server:
        yield server


@pytest.fixture
def connect(server):
    with ExitStack() as stack:

        def connect(url=server.url, model=MODEL, key=None, concurrency=4, timeout=30, retries=2):
            teacher = EndpointTeacher(url, model, key, concurrency, timeout, retries)
            return stack.enter_context(teacher)

        yield connect


def set_logprob(value):
    return Fault(edit=lambda choice: choice["prompt_logprobs"][2]["41"].update(logprob=value))


@pytest.mark.parametrize("top_k", [0, 5])
def test_scores_equal_the_models_own_and_keep_their_order(server, connect, tiny_model, top_k):
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(tiny_model)
    likeliest = int(network(torch.tensor([[1, 7]])).logits[0, -1].argmax())
    requests = [REQUEST, Request([1, 7, likeliest], 1), Request(list(range(50, 70)), 19)]
    server.faults = [Fault(delay=0.05)]
    for request, scored in zip(requests, connect().score(requests, top_k), strict=True):
        logits = network(torch.tensor([request.tokens])).logits[0, request.start - 1 : -1]
        expected = logits.detach().log_softmax(-1)
        own = expected[range(len(expected)), request.tokens[request.start :]]
        np.testing.assert_allclose(scored.logprobs, own, atol=1e-5)
        assert scored.logprobs.dtype == np.float32
        if top_k:
            assert scored.top_tokens.tolist() == expected.topk(top_k).indices.tolist()
            np.testing.assert_allclose(scored.top_logprobs, expected.topk(top_k).values, atol=1e-5)
        else:
            assert scored.top_tokens is None


def test_it_scores_for_a_caller_that_runs_an_event_loop(connect):
    async def score():
        return connect().score([REQUEST], 0)

    assert asyncio.run(score())[0].logprobs.shape == (3,)


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/completions"])
def test_the_url_may_end_in_several_ways(server, connect, tokenizer, ending):
    assert connect(server.url.removesuffix("/v1") + ending).probe(tokenizer, 0) == 1024


@pytest.mark.parametrize("url", ["localhost:8000", "", "http://", "http://127.0.0.1:port"])
def test_what_is_not_a_url_is_refused(url):
    with pytest.raises(InputError, match=r"teacher\.url is not a web address"):
        EndpointTeacher(url, MODEL, None, 1, 1, 0)


def test_concurrency_is_used_and_bounded(server, connect):
    server.always = Fault(delay=0.1)
    assert None not in connect(concurrency=3).score([REQUEST] * 7, 0)
    assert server.most_at_once == 3


def test_passing_faults_are_retried(server, connect):
    server.faults = [Fault(429), Fault(503), Fault(hang_up=True)]
    teacher = connect(retries=3)
    assert teacher.score([REQUEST], 0)[0].logprobs.shape == (3,)
    assert (len(server.requests), teacher.last_failure) == (4, None)


def test_it_waits_as_long_as_the_server_asks(server, connect):
    server.faults = [Fault(429, headers={"Retry-After": "0.3"})]
    started = time.monotonic()
    assert connect().score([REQUEST], 0)[0] is not None
    assert time.monotonic() - started >= 0.3


@pytest.mark.parametrize("header", ["soon", "-5", "nan", ""])
def test_a_senseless_retry_after_is_ignored(server, connect, header):
    server.faults = [Fault(429, headers={"Retry-After": header})]
    assert connect().score([REQUEST], 0)[0] is not None


def test_it_does_not_wait_for_a_day(server, connect):
    server.faults = [Fault(429, "Quota spent", headers={"Retry-After": "86400"})]
    teacher = connect()
    assert teacher.score([REQUEST], 0) == [None]
    assert "answered 429 (Quota spent) and asks for a wait of 86,400 s" in teacher.last_failure
    assert len(server.requests) == 1


@pytest.mark.parametrize("is_date", [False, True])
def test_a_long_wait_is_explained_and_costs_no_retry(server, connect, monkeypatch, is_date):
    slept, told, sleep = [], [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: slept.append(seconds) or sleep(0))
    monkeypatch.setattr(waits, "listener", told.append)
    monkeypatch.setattr(waits, "_until", 0.0)
    header = formatdate(time.time() + 300, usegmt=True) if is_date else "300"
    server.faults = [Fault(429, headers={"Retry-After": header})] * 3
    assert connect(retries=0).score([REQUEST], 0)[0] is not None
    assert [seconds for seconds in slept if seconds] == pytest.approx([300] * 3, abs=20)
    assert told[0].until > time.time() + 280 and "answered 429, and asks" in told[0].message


def test_a_server_that_always_asks_for_a_wait_is_given_up_on(server, connect):
    server.always = Fault(429, headers={"Retry-After": "0.001"})
    teacher = connect()
    assert teacher.score([REQUEST], 0) == [None]
    assert len(server.requests) == 11 and "at most 10 times" in teacher.last_failure


def test_a_request_out_of_retries_does_not_take_the_others_with_it(server, connect):
    server.faults = [Fault(500, "Out of memory")] * 3
    teacher = connect(concurrency=1)
    assert [scored is None for scored in teacher.score([REQUEST] * 3, 0)] == [True, False, False]
    assert "answered 500 (Out of memory)" in teacher.last_failure


def test_refused_requests_are_neither_retried_nor_taken_for_a_dead_server(server, connect):
    server.max_model_len = 10
    teacher = connect(concurrency=1)
    results = teacher.score([Request([5] * 10, 1)] * 4 + [REQUEST], 0)
    assert [scored is None for scored in results] == [True] * 4 + [False]
    assert len(server.requests) == 5
    assert "maximum context length" in teacher.last_failure


@pytest.mark.parametrize("fault", [Fault(delay=60), Fault(trickle=True)])
def test_the_time_limit_covers_the_whole_request(server, connect, fault):
    server.always = fault
    teacher = connect(timeout=0.2, retries=0)
    assert teacher.score([REQUEST], 0) == [None]
    assert "teacher.timeout_seconds=0.2" in teacher.last_failure


@pytest.mark.parametrize("fault", [Fault(delay=60), Fault(503), Fault(hang_up=True)])
def test_a_dead_server_is_given_up_on_until_the_next_call(server, connect, fault):
    server.always = fault
    teacher = connect(timeout=0.4, retries=1)
    assert teacher.score([REQUEST] * 200, 0) == [None] * 200
    assert len(server.requests) <= 16
    server.always = None
    assert teacher.score([REQUEST], 0)[0] is not None


@pytest.mark.parametrize(
    ("status", "key"), [(401, "api_key_env"), (403, "api_key_env"), (404, "model")]
)
def test_losing_access_ends_the_run_at_once(server, connect, status, key):
    server.always = Fault(status)
    with pytest.raises(RunError, match=rf"answered {status}.*teacher\.{key}"):
        connect().score([REQUEST] * 50, 0)
    assert len(server.requests) <= 8


@pytest.mark.parametrize(
    "fault",
    [
        Fault(body=b"<html>Welcome</html>"),
        Fault(body=b"[]"),
        Fault(body=b'{"choices": []}'),
        Fault(edit=lambda choice: choice.update(prompt_logprobs=None)),
        Fault(edit=lambda choice: choice["prompt_logprobs"].pop()),
        Fault(edit=lambda choice: choice["prompt_logprobs"].insert(0, None)),
        Fault(edit=lambda choice: choice["prompt_logprobs"].reverse()),
        Fault(edit=lambda choice: choice["prompt_logprobs"][2].pop("41")),
        Fault(edit=lambda choice: choice["prompt_logprobs"][2].update(word={"logprob": -1})),
        Fault(edit=lambda choice: [choice["prompt_logprobs"][2].popitem() for _ in range(2)]),
        *map(set_logprob, [None, "-1.5", False, float("nan"), float("inf"), 3.2]),
    ],
)
def test_a_malformed_reply_is_never_turned_into_numbers(server, connect, fault):
    server.always = fault
    teacher = connect()
    assert teacher.score([REQUEST], 3) == [None]
    assert "gave a reply that" in teacher.last_failure


def test_an_impossible_token_stays_finite(server, connect):
    server.always = set_logprob(float("-inf"))
    assert connect().score([REQUEST], 0)[0].logprobs[0] == IMPOSSIBLE


def test_the_key_is_sent_and_never_shown(server, connect, tokenizer, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv(VARIABLE, f"{KEY}\n")
    server.key = KEY
    teacher = connect(key=VARIABLE)
    assert teacher.probe(tokenizer, 0) == 1024
    server.always = Fault(401, f"Incorrect key: {KEY}")
    with pytest.raises(RunError, match=r"Incorrect key: \[redacted\].*refuses the key") as raised:
        teacher.score([REQUEST], 0)
    shown = [*traceback.format_exception(raised.value), repr(vars(teacher)), caplog.text]
    assert KEY not in "".join(shown)


def test_a_redirect_is_not_followed(server, connect, tiny_model, tokenizer, monkeypatch):
    monkeypatch.setenv(VARIABLE, KEY)
    other = TeacherServer(tiny_model)
    with other as elsewhere:
        server.always = Fault(307, headers={"Location": f"{elsewhere}/completions"})
        with pytest.raises(InputError, match=rf"redirect to {elsewhere}.*teacher\.url"):
            connect(key=VARIABLE).probe(tokenizer, 0)
    assert other.requests == []


def test_probe_of_a_closed_port_hides_the_urls_password(connect, tokenizer):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://me:{KEY}@127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(InputError, match=r"could not be reached.*teacher\.url") as raised:
            connect(url, timeout=1).probe(tokenizer, 0)
    assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    ("value", "variable", "message"),
    [
        (None, VARIABLE, f"{VARIABLE}, which is not set"),
        (None, KEY, "names a variable, which is not set"),
        (f"{KEY}\nmore", VARIABLE, "characters that no key has"),
        (f"{KEY}x", VARIABLE, "refuses the key"),
        (None, None, "wants a key"),
    ],
)
def test_probe_explains_key_trouble(
    server, connect, tokenizer, monkeypatch, value, variable, message
):
    server.key = KEY
    if value:
        monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(InputError, match=message) as raised:
        connect(key=variable).probe(tokenizer, 0)
    assert "teacher.api_key_env" in str(raised.value)
    assert KEY not in str(raised.value)


def test_probe_lists_the_served_models(connect, tokenizer):
    with pytest.raises(InputError, match=r"teacher\.model 'other'\. It serves: teacher\."):
        connect(model="other").probe(tokenizer, 0)


def test_probe_does_without_a_list_of_models(server, connect, tokenizer):
    server.lists_models = False
    assert connect().probe(tokenizer, 0) is None
    with pytest.raises(InputError, match=r"does not exist.*teacher\.model 'other'"):
        connect(model="other").probe(tokenizer, 0)


def test_probe_wants_prompt_logprobs(server, connect, tokenizer):
    server.always = Fault(edit=lambda choice: choice.pop("prompt_logprobs"))
    with pytest.raises(InputError, match=r"no prompt log-probabilities.*teacher\.url"):
        connect().probe(tokenizer, 0)


def test_probe_names_the_servers_limit_on_top_k(connect, tokenizer):
    assert connect().probe(tokenizer, 20) == 1024
    with pytest.raises(InputError, match=r"Set opd\.top_k to 20 or less"):
        connect().probe(tokenizer, 21)


@pytest.mark.parametrize(("merges", "cause"), [(0, "there and"), (30, "out of vocabulary")])
def test_probe_notices_another_tokenizer(connect, merges, cause):
    with pytest.raises(InputError, match=rf"{cause}.*Set teacher\.tokenizer"):
        connect().probe(kinds.byte_level(merges), 0)
