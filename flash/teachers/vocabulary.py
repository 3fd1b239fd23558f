"""Decides whether the teacher can read the student's token ids as they are."""

from typing import Any

from flash.data.chat import Chat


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
    [prompt] = chat.encode([chat.render_prompt([{"role": "user", "content": "Hello"}])])
    return {*prompt, tokenizer.eos_token_id}
