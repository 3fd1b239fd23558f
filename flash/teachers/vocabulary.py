"""What a student's and a teacher's tokenizers share, and how each opens and closes a reply."""

from typing import Any

from flash.data.chat import Chat
from flash.teachers.token_bytes import TokenBytes

_QUESTION = {"role": "user", "content": "Hello"}
_REPLY = "Welcome"


def same_vocabulary(student_tokenizer: Any, teacher_tokenizer: Any) -> bool:
    """No id means two things, and one side lacks only added tokens that the student can spare."""
    student, teacher = pieces_by_id(student_tokenizer), pieces_by_id(teacher_tokenizer)
    if any(student[token] != teacher[token] for token in student.keys() & teacher.keys()):
        return False
    student_only, teacher_only = student.keys() - teacher.keys(), teacher.keys() - student.keys()
    return (
        teacher_only <= teacher_tokenizer.added_tokens_decoder.keys()
        and student_only <= student_tokenizer.added_tokens_decoder.keys()
        and not (student_only and student_only & _in_every_conversation(student_tokenizer))
    )


def pieces_by_id(tokenizer: Any) -> dict[int, str]:
    return {token: piece for piece, token in tokenizer.get_vocab().items()}


def _in_every_conversation(tokenizer: Any) -> set[int]:
    chat = Chat(tokenizer)
    [prompt] = chat.encode([chat.render_prompt([_QUESTION])])
    return {*prompt, tokenizer.eos_token_id}


def opens_with_space(chat: Chat, spelling: TokenBytes) -> bool:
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
