"""Completes a request with what training used, and refuses what a server would get wrong."""

import json
from typing import Any

from pydantic import ValidationError

from flash.errors import first_line, suggest
from flash.serving.fields import FOR_THE_PROMPT, KINDS, NEEDS_VLLM, NO_EFFECT, UNSUPPORTED
from flash.serving.spec import BASE, ServerSpec

Body = dict[str, Any]


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field


def refuse(field: str, why: str) -> Refusal:
    return Refusal(f"'{field}' {why}", field=field)


def completed(raw: bytes, is_chat: bool, spec: ServerSpec) -> Body:
    try:
        given = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not JSON: {first_line(error)}") from None
    if not isinstance(given, dict):
        raise Refusal("The body should be a JSON object.")
    rollout = spec.config.rollout
    body: Body = {"model": spec.name, "temperature": rollout.temperature, "top_p": rollout.top_p}
    body |= {"top_k": rollout.top_k or 0} | ({"min_p": rollout.min_p} if rollout.min_p else {})
    body |= {
        key: _checked(key, value)
        for key, value in given.items()
        if value is not None and key not in NO_EFFECT
    }
    if body["model"] not in (spec.name, BASE):
        raise Refusal(f"There is no such model. Use '{spec.name}' or '{BASE}'.", 404, "model")
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if body["top_p"] == 0:  # The likeliest token alone, which vLLM takes only in these terms.
        body |= {"top_p": 1, "top_k": 1}
    for key, harmless in UNSUPPORTED.items():
        if body.pop(key, harmless) != harmless:
            fix = "Use 'tools' and 'tool_choice'" if key.startswith("function") else "Leave it out"
            raise refuse(key, f"is not supported by this server. {fix}.")
    if is_chat:
        body["messages"] = _messages(body.get("messages"), spec)
    if spec.extra_words is None:
        _check_without_vllm(body, is_chat)
    _check_token_ids(body, spec)
    body["stop_token_ids"] = sorted({*spec.end_tokens, *body.get("stop_token_ids", ())})
    if "stop" in body:
        stops = [body["stop"]] if isinstance(body["stop"], str) else body["stop"]
        return body | {"stop": list(filter(None, stops))}
    # The run's own stop string stays in the text, as it did for the reward.
    return (
        {"stop": rollout.stop, "include_stop_str_in_output": True} if rollout.stop else {}
    ) | body


def _checked(key: str, value: Any) -> Any:
    if key not in KINDS:
        return value
    kind, words = KINDS[key]
    try:
        checked = kind.validate_python(value)
    except ValidationError:
        raise refuse(key, f"should be {words}.") from None
    # A checked object would lose its other keys.
    return value if key in ("tools", "stream_options") else checked


def _check_token_ids(body: Body, spec: ServerSpec) -> None:
    for key in ("logit_bias", "stop_token_ids"):
        for token in map(int, body.get(key, ())):
            if token >= spec.vocab_size:
                raise refuse(key, f"names token {token}, and the last is {spec.vocab_size - 1}.")


def _check_without_vllm(body: Body, is_chat: bool) -> None:
    if not is_chat and body.get("logprobs") is not None and body["logprobs"] is not False:
        body["logprobs"] = True  # There, 0 asks for those of the sampled tokens.
    for key, harmless in NEEDS_VLLM.items():
        if body.pop(key, harmless) != harmless:
            raise refuse(key, "needs vLLM, and this server runs without it. Leave it out.")
    known = {"model", "generation_config", *KINDS}
    known = known | {"messages"} if is_chat else (known | {"prompt"}) - FOR_THE_PROMPT
    for key in body.keys() - known:
        advice = suggest(key[:80], known, "Leave it out.")
        raise refuse(key[:80], f"is not a field that this server knows. {advice}")
    if not is_chat and not isinstance(body.get("prompt"), str):
        raise refuse("prompt", "should be one string, on a server that runs without vLLM.")


def _messages(messages: Any, spec: ServerSpec) -> list[Body]:
    if not (messages and isinstance(messages, list) and all(map(_is_message, messages))):
        raise refuse("messages", "should be a list of objects, each with a role and its content.")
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
    """vLLM would fetch any address that a client names."""
    match part:
        case {"type": "text", "text": str()}:
            pass
        case {"type": "image_url"} if not spec.has_vision:
            raise refuse("messages", "has an image, and this model reads no images.")
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:image/"):
            pass
        case _:
            raise refuse("messages", "has a part that is neither text nor an image as a data: URL.")
