"""One side of a chat, as a client of the server."""

import json
from collections.abc import Iterator
from typing import Any

import httpx

from flash.data.prompts import Message
from flash.errors import InputError, RunError, first_line


class Conversation:
    def __init__(self, url: str, key: str, model: str, sampling: dict[str, Any]) -> None:
        self.model, self.was_cut_off = model, False
        self.messages: list[Message] = []
        self._url, self._key, self._sampling = f"{url}/chat/completions", key, sampling

    def reply(self, text: str) -> Iterator[str]:
        """The answer, piece by piece. One that fails or is abandoned leaves the history alone."""
        messages, answer = [*self.messages, {"role": "user", "content": text}], ""
        for choice in self._stream(messages):
            self.was_cut_off = choice.get("finish_reason") == "length"
            answer += (piece := choice["delta"].get("content") or "")
            yield piece
        self.messages = [*messages, {"role": "assistant", "content": answer}]

    def _stream(self, messages: list[Message]) -> Iterator[dict[str, Any]]:
        body = {"model": self.model, "messages": messages, "stream": True, **self._sampling}
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        try:
            with httpx.stream(
                "POST",
                self._url,
                content=json.dumps(body),
                headers=headers,
                timeout=None,
                trust_env=False,  # The server is on this machine, whatever proxy is set.
            ) as response:
                if response.is_error:
                    raise InputError(_complaint(response.read()))
                for event in _events(response):
                    if "error" in event:
                        raise RunError(f"The server failed: {event['error']}")
                    yield from event["choices"]
        except (httpx.HTTPError, ValueError) as error:
            raise RunError(f"The server's answer broke off: {first_line(error)}") from None


def _events(response: httpx.Response) -> Iterator[dict[str, Any]]:
    # Not iter_lines, which also breaks at the Unicode separators that a reply may hold.
    unread = b""
    for piece in response.iter_bytes():
        *lines, unread = (unread + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))


def _complaint(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return body.decode(errors="replace")
