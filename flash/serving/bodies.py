"""Completes a request with what training used, and refuses what a server would get wrong."""

import json
from typing import Any

from flash.errors import first_line
from flash.serving.spec import BASE, ServerSpec

Body = dict[str, Any]
# transformers' server passes over these in silence. Each comes with the value that does nothing.
_NEEDS_VLLM: Body = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "logprobs": False,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "tool_choice": "auto",
}
_RANGES = {"temperature": (0, 100), "top_p": (0, 1), "max_tokens": (1, 1 << 31)}


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def completed(raw: bytes, is_chat: bool, spec: ServerSpec) -> Body:
    try:
        given = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not JSON: {first_line(error)}") from None
    if not isinstance(given, dict):
        raise Refusal("The body should be a JSON object.")
    rollout, uses_vllm = spec.config.rollout, spec.extra_words is not None
    body = {"model": spec.name, "temperature": rollout.temperature, "top_p": rollout.top_p}
    body |= {key: value for key, value in given.items() if value is not None}
    if body["model"] not in (spec.name, BASE):
        raise Refusal(f"There is no such model. Use '{spec.name}' or '{BASE}'.", 404)
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    _check_ranges(body)
    if is_chat:
        body["messages"] = _messages(body.get("messages"), spec)
    if rollout.stop and "stop" not in body:
        # A stop string stays in the text, as it did for the reward.
        body |= {"stop": rollout.stop} | ({"include_stop_str_in_output": True} if uses_vllm else {})
    if uses_vllm:
        return {"top_k": rollout.top_k or 0, "stop_token_ids": spec.end_tokens} | body
    for key, harmless in _NEEDS_VLLM.items():
        if body.pop(key, harmless) != harmless:
            raise Refusal(f"'{key}' needs vLLM, and this server runs without it. Leave it out.")
    return body


def _check_ranges(body: Body) -> None:
    for key, (low, high) in _RANGES.items():
        value = body.get(key, low)
        if type(value) not in (int, float) or not low <= value <= high:
            raise Refusal(f"'{key}' should be a number from {low} to {high:,}.")


def _messages(messages: Any, spec: ServerSpec) -> list[Body]:
    if not (messages and isinstance(messages, list) and all(map(_is_message, messages))):
        raise Refusal("'messages' should be a list of objects, each with a role and its content.")
    for message in messages:
        if isinstance(message.get("content"), list):
            for part in message["content"]:
                _check_part(part, spec)
    system = spec.config.data.system_prompt
    if system and messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    return messages


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str | list | None)
    )


def _check_part(part: Any, spec: ServerSpec) -> None:
    """Both servers would fetch any address that a client names, and one would read its files."""
    match part:
        case {"type": "text", "text": str()}:
            pass
        case {"type": "image_url"} if not spec.has_vision:
            raise Refusal("This model reads no images.")
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:image/"):
            pass
        case _:
            raise Refusal("A part of a message should be text, or an image as a data: URL.")
