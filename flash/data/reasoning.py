"""An assistant turn's reasoning, wherever the row keeps it."""

from flash.data.prompts import Message, message_text

FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")
OPEN, CLOSE = "<think>", "</think>"


def split_reasoning(message: Message, reads_tags: bool) -> tuple[str, Message]:
    """The reasoning, and the turn without it. With `reads_tags`, it may be in the turn's text."""
    reasoning = next(
        (text for key in FIELDS if isinstance(text := message.get(key), str) and text), ""
    )
    rest = {key: value for key, value in message.items() if key not in FIELDS}
    before, closed, answer = message_text(message).partition(CLOSE)
    if not (reads_tags and closed):
        return reasoning, rest
    # Where the prompt opens the reasoning, what a model wrote has only the closing tag.
    inline = before.lstrip().removeprefix(OPEN).strip()
    if inline not in reasoning:
        reasoning = f"{reasoning}\n\n{inline}".lstrip()
    return reasoning, rest | {"content": answer.lstrip()}


def whole_and_answer(completion: str) -> list[str]:
    """The text, and also what follows its reasoning if it starts with some."""
    before, closed, answer = completion.partition(CLOSE)
    is_leading = closed and OPEN not in before.lstrip().removeprefix(OPEN)
    return [completion, answer.lstrip()] if is_leading else [completion]


def may_reason(message: Message) -> bool:
    """A quick test, which most turns fail."""
    return not message.keys().isdisjoint(FIELDS) or CLOSE in (message.get("content") or "")
