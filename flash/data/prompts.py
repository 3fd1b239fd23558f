"""Chat messages, in the one shape that the rest of Flash sees."""

from typing import Any

Message = dict[str, Any]


def message_text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content if isinstance(part, dict))
    return str(content)


def as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def shows_images(messages: list[Message]) -> bool:
    """Content is text, except in a turn with images, where it is text and image parts."""
    parts = (part for m in messages if isinstance(m.get("content"), list) for part in m["content"])
    return any(isinstance(part, dict) and part.get("type") == "image" for part in parts)


def without_answer(messages: list[Message]) -> list[Message]:
    """Closing assistant turns are the reference answer, which a prompt must not show."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end]


def is_prefill(message: Message) -> bool:
    """The given beginning of an assistant turn, which the model continues."""
    return message["role"] == "assistant" and message.get("prefix") is True


def last_asked(messages: list[Message]) -> str:
    """The text of a prompt's last turn, short of a prefill."""
    return message_text((without_answer(messages) or messages)[-1])


def is_trained(message: Message) -> bool:
    """An assistant turn that says something, and is not switched off with `weight: 0`."""
    if message["role"] != "assistant" or message.get("weight") == 0 or is_prefill(message):
        return False
    return bool(message_text(message).strip() or message.get("tool_calls"))
