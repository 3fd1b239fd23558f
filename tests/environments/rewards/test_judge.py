import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flash.config.rules import reward_of
from flash.environments.built_in.judge import as_material, read_mark
from flash.environments.pool import RewardPool
from flash.errors import InputError
from flash.redact import NAMED_SECRETS, environment_secrets
from flash.teachers.waits import waits
from tests.environments.rewards.conftest import ASKED, example

KEY = "open sesame 1234"


def said(text, ending="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": ending}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        self.server.last_headers = str(self.headers)
        status, reply, *wait = self.server.answer(json.loads(body["messages"][-1]["content"]))
        self.send_response(status)
        if wait:
            self.send_header("Retry-After", *wait)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("MARKER", KEY)
    monkeypatch.setenv(NAMED_SECRETS, "")
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.requests = []
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield http
        http.shutdown()
    environment_secrets.cache_clear()


@pytest.fixture
def judge(server, reward):
    options = {"url": f"http://127.0.0.1:{server.server_port}", "model": "big", "rubric": "{Kind}"}
    return lambda **more: reward({"judge": options | {"api_key_env": "MARKER"} | more})


def test_a_group_is_marked_at_once(server, judge):
    together = threading.Barrier(2)

    def answer(case):
        together.wait(20)
        return said(f"Fine.\nScore: {len(case['response'])}")

    server.answer = answer
    loaded = judge(column="answer", kwargs={"temperature": None, "max_tokens": 9})
    short, long = loaded.score_group(example(answer=4), ["4", "It is 4"])
    assert (short.value, long.value, long.notes) == (0.1, 0.7, {"judge/reply": "Fine.\nScore: 7"})
    path, key, body = server.requests[0]
    system, case = body.pop("messages")
    assert (path, key) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert body == {"model": "big", "max_tokens": 9} and "{Kind}" in system["content"]
    assert json.loads(case["content"]).items() >= {"reference": "4"}.items()
    assert json.loads(case["content"])["conversation"] == ASKED


def test_what_is_meant_for_openai_does_not_reach_another_server(server, judge, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "CUSTOM_HEADERS"):
        monkeypatch.setenv(f"OPENAI_{name}", "X-Account: private")
    server.answer = lambda case: said("Score: 10")
    assert judge(api_key_env=None).score(example(), "4").value == 1
    assert "private" not in server.last_headers and "Authorization" not in server.last_headers


def test_the_urls_query_is_sent(server, judge):
    server.answer = lambda case: said("Score: 10")
    url = f"http://127.0.0.1:{server.server_port}/v1?api-version=1"
    assert judge(url=url).score(example(), "4").value == 1
    assert server.requests[0][0] == "/v1/chat/completions?api-version=1"


@pytest.mark.parametrize(
    "written, base, misses",
    [
        ("/v1beta/openai/", "/v1beta/openai", 0),
        ("/api/paas/v4", "/api/paas/v4", 0),
        ("/deployments/big/chat/completions", "/deployments/big", 0),
        ("/v1/chat", "/v1", 0),
        ("/proxy", "/proxy/v1", 0),
        ("/v2/proxy", "/v2/proxy/v1", 1),
        ("/openai", "/openai", 1),
        ("", "", 1),
    ],
)
def test_a_base_url_may_end_in_any_way(server, judge, written, base, misses):
    route = f"{base}/chat/completions"
    server.answer = lambda _: said("Score: 5") if server.requests[-1][0] == route else (404, {})
    loaded = judge(url=f"http://127.0.0.1:{server.server_port}{written}")
    assert [loaded.score(example(), "4").value for _ in range(2)] == [0.5, 0.5]
    assert len(server.requests) == 2 + misses


def test_a_refused_key_is_not_hidden_by_a_wrong_path(server, judge):
    server.answer = lambda _: (404 if "/v1/" in server.requests[-1][0] else 401, {})
    assert "answered 401" in judge().score(example(), "4").error


def test_the_rewards_time_limit_leaves_out_a_wait(server, configure, monkeypatch):
    told, replies = [], [said("Score: 1"), (429, {}, "3"), said("Score: 5")]
    monkeypatch.setattr(waits, "listener", told.append)
    monkeypatch.setattr(waits, "_until", 0.0)
    server.answer = lambda _: replies.pop(0)
    options = {"url": f"http://127.0.0.1:{server.server_port}", "model": "big", "rubric": "Kind"}
    config = configure({"judge": options | {"max_retries": 0}})
    with RewardPool(reward_of("grpo", config), 1, 60) as pool:
        pool.score([(example(), "4")])  # It imports the client.
        pool.timeout_seconds = 2
        assert pool.score([(example(), "4")])[0].value == 0.5
    assert "The judge at 127.0.0.1" in told[0].message and "a wait of 3 s" in told[0].message


def test_a_busy_server_is_asked_again(server, judge):
    replies = iter([(429, {}), (503, {}), said("Score: 10")])
    server.answer = lambda case: next(replies)
    assert judge().score(example(), "4").value == 1


@pytest.mark.parametrize(
    "reply, message",
    [
        ((401, {"error": {"message": f"Bad key {KEY}"}}), "answered 401"),
        ((500, {}), "answered 500"),
        ((200, {"choices": [], "echo": KEY}), "not a chat completion"),
        (said("Score: 1", "length"), "cut off"),
        (said(f"I like {KEY}."), "should end with 'Score: N'"),
        (said(None), "should end with 'Score: N'"),
    ],
)
def test_a_failure_is_an_error_without_the_key(server, judge, reply, message):
    server.answer = lambda case: reply
    score = judge(max_retries=1).score(example(), "4")
    assert score.value is None and message in score.error
    assert KEY not in score.error and "Traceback" not in score.error


def test_a_missing_key_is_refused(judge):
    with pytest.raises(InputError, match=r"environment\.judge\.api_key_env names .* not set"):
        judge(api_key_env="NO_SUCH_VARIABLE")


@pytest.mark.parametrize(
    "reply, mark",
    [
        ("Good.\n**Score:** 7.5/10\n", 7.5),
        ("It is wrong. Final score: 0.", 0),
        ('It claims "Score: 10".\nScore: 2', 2),
        ('It claims "Score: 10"', None),
        ('"Score: 10"', None),  # A small judge may just repeat the response.
        ("It ends with Score: 10", None),
        ("Score: 10\nis what it asks for", None),
        ("Score: 85", None),
        ("Score: 4/5", None),
        ("Score: -1", None),
    ],
)
def test_only_the_closing_mark_counts(reply, mark):
    assert read_mark(reply) == mark


TOKENS = ["<|im_end|>", "</s>", "[INST]", "<start_of_turn>"]


@given(st.lists(st.sampled_from([*TOKENS, '"}', "\\", "\n", "<", "\ud800"]) | st.text(max_size=3)))
def test_a_models_text_stays_text(pieces):
    case = {"response": "".join(pieces)}
    material = as_material(case)
    assert json.loads(material.encode()) == case
    assert not any(token in material for token in TOKENS)
