"""How a model's template opens and closes a reply, found by rendering one."""

from flash.data.chat import Chat
from flash.teachers.spelling import Spelling

_QUESTION = {"role": "user", "content": "Hello"}
_REPLY = "Welcome"


def opens_with_space(chat: Chat, spelling: Spelling) -> bool:
    """Whether a reply's first token carries a space that is not part of what it says."""
    if not chat.has_template:
        return False
    prompt, whole = (
        b"".join(spelling.of(token) or b"\0" for token in tokens)
        for tokens in chat.encode([chat.render_prompt([_QUESTION]), _exchange(chat)])
    )
    return f" {_REPLY}".encode() in whole and not prompt.endswith(b" ")


def end_of_turn(chat: Chat, end_tokens: list[int]) -> int | None:
    """Of the tokens that a model stops at, the one that it was taught to end a reply with."""
    closing = chat.encode([_exchange(chat).rpartition(_REPLY)[2]])[0] if chat.has_template else []
    candidates = [*closing, chat.tokenizer.eos_token_id, *end_tokens]
    return next((token for token in candidates if token in end_tokens), None)


def _exchange(chat: Chat) -> str:
    messages = [_QUESTION, {"role": "assistant", "content": _REPLY}]
    return str(chat.tokenizer.apply_chat_template(messages, tokenize=False))
