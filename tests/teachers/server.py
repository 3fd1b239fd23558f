"""A loopback server that scores with a real model and replies as vLLM 0.24 does.

with TeacherServer(folder) as url: ...

Keep the object to switch faults on, or to see what it was asked.
"""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "teacher"


@dataclass(frozen=True)
class Fault:
    """What happens to a request for a completion."""

    status: int | None = None
    message: str = "Something went wrong."
    headers: dict[str, str] = field(default_factory=dict)
    delay: float = 0.0
    trickle: bool = False
    """Sends the body a byte at a time, slowly."""
    hang_up: bool = False
    body: bytes | None = None
    edit: Callable[[dict], object] | None = None
    """Changes the reply's one choice in place."""


class TeacherServer:
    def __init__(self, folder, model=MODEL, key=None, max_logprobs=20, max_model_len=1024):
        self.model, self.key = model, key
        self.max_logprobs, self.max_model_len = max_logprobs, max_model_len
        self.lists_models = True
        self.faults: list[Fault] = []
        """Used up in order, one for each request."""
        self.always: Fault | None = None
        """Applies once `faults` is empty."""
        self.requests: list[dict] = []
        self.most_at_once = 0
        self._at_once = 0
        self._network, self._tokenizer = _load(str(folder))
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    def __enter__(self):
        self._stopping.clear()
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.teacher = self
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        return self.url

    def __exit__(self, *_):
        self._stopping.set()
        self._http.shutdown()
        self._http.server_close()

    def _models(self):
        card = {"id": self.model, "object": "model", "max_model_len": self.max_model_len}
        return 200, {"object": "list", "data": [card]}

    def _admit(self, request):
        with self._lock:
            self.requests.append(request)
            fault = self.faults.pop(0) if self.faults else self.always or Fault()
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        self._stopping.wait(fault.delay)
        with self._lock:
            self._at_once -= 1
        return fault

    def _complete(self, request, fault):
        if refusal := _error(fault.status, fault.message) if fault.status else self._check(request):
            return refusal
        top_k = request.get("prompt_logprobs")
        with self._lock:
            rows = None if top_k is None else self._prompt_logprobs(request["prompt"], top_k)
        choice = {"index": 0, "text": "", "finish_reason": "length", "prompt_logprobs": rows}
        if fault.edit:
            fault.edit(choice)
        return 200, {"object": "text_completion", "model": self.model, "choices": [choice]}

    def _check(self, request):
        tokens, top_k = request["prompt"], request.get("prompt_logprobs") or 0
        if request["model"] != self.model:
            return _error(404, f"The model `{request['model']}` does not exist.")
        if request.get("max_tokens", 16) < 1:
            return _error(400, "max_tokens must be at least 1, got 0.")
        if len(tokens) + request.get("max_tokens", 16) > self.max_model_len:
            return _error(
                400, f"This model's maximum context length is {self.max_model_len} tokens."
            )
        if top_k > self.max_logprobs:
            limit = f"which is greater than max allowed: {self.max_logprobs}"
            return _error(400, f"Requested prompt logprobs of {top_k}, {limit}")
        if max(tokens) >= self._network.config.vocab_size:
            return _error(400, f"Token id {max(tokens)} is out of vocabulary")
        return None

    def _prompt_logprobs(self, tokens, top_k):
        import torch

        with torch.no_grad():
            logprobs_TV = self._network(torch.tensor([tokens])).logits[0].float().log_softmax(-1)
        rows = [None]
        for token, logprobs_V in zip(tokens[1:], logprobs_TV, strict=False):
            # The prompt's own token comes first, then the likeliest.
            ranks = {token: int((logprobs_V >= logprobs_V[token]).sum())}
            likeliest = logprobs_V.topk(top_k).indices.tolist()
            ranks |= {other: rank for rank, other in enumerate(likeliest, 1)}
            rows.append(
                {
                    str(other): {
                        "logprob": max(logprobs_V[other].item(), -9999.0),
                        "rank": rank,
                        "decoded_token": self._tokenizer.decode([other]),
                    }
                    for other, rank in ranks.items()
                }
            )
        return rows


class _Http(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        teacher = self.server.teacher
        if self._may_enter("/v1/models" if teacher.lists_models else None):
            self._send(*teacher._models(), Fault())

    def do_POST(self):
        teacher = self.server.teacher
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        # A client that gave up may have sent no body.
        if body and self._may_enter("/v1/completions"):
            request = json.loads(body)
            fault = teacher._admit(request)
            if not (fault.hang_up or teacher._stopping.is_set()):
                self._send(*teacher._complete(request, fault), fault)

    def log_message(self, *_):
        """Keeps the tests' output clean."""

    def _may_enter(self, path):
        key = self.server.teacher.key
        if key and self.headers.get("Authorization") != f"Bearer {key}":
            self._send(401, {"error": "Unauthorized"}, Fault())
        elif self.path != path:
            self._send(404, {"detail": "Not Found"}, Fault())
        else:
            return True
        return False

    def _send(self, status, reply, fault):
        body = json.dumps(reply).encode() if fault.body is None else fault.body
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | fault.headers).items():
                self.send_header(name, value)
            self.end_headers()
            while fault.trickle and body and not self.server.teacher._stopping.wait(0.02):
                self.wfile.write(body[:1])
                body = body[1:]
            self.wfile.write(body)


def _error(status, message):
    return status, {"error": {"message": message, "type": "Error", "param": None, "code": status}}


@cache
def _load(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(folder).float().eval()
    return network, AutoTokenizer.from_pretrained(folder)
