"""Checks OPD's teacher before any weights load."""

from pathlib import Path

from flash.config.schema import RunConfig
from flash.data.chat import Chat
from flash.data.store import Example
from flash.errors import FlashError, KeyRefused
from flash.models.files import commit_of, locate_model
from flash.models.tokenizer import end_tokens, has_tokenizer, load_chat, usable_vocabulary
from flash.runs.job import TeacherSpec
from flash.teachers.endpoint import connect_teacher
from flash.teachers.translation import Translator


def read_teacher(config: RunConfig, will_run: bool) -> tuple[TeacherSpec, Chat | None]:
    """An endpoint is asked only for a run, so that a plan can be made anywhere."""
    from flash.models.shape import build_skeleton, read_shape

    teacher, shape, context = config.teacher, None, None
    assert teacher.model
    source = teacher.tokenizer or teacher.model
    try:
        folder = locate_model(source, needs_config=not teacher.url, revision=teacher.revision)
    except KeyRefused as refusal:
        raise KeyRefused(f"teacher.{refusal.key}", str(refusal)) from None
    except FlashError as error:
        advice = "\n  An endpoint's teacher needs its tokenizer: set teacher.tokenizer."
        raise KeyRefused("teacher.model", f"{error}{advice if teacher.url else ''}") from None
    commit = commit_of(source, folder)
    if not teacher.url:
        shape = read_shape(
            build_skeleton(folder, config.trust_remote_code), Path(teacher.model).name
        )
        context = shape.context_length
    if not will_run and not has_tokenizer(folder):
        return TeacherSpec(folder, shape, 0, [], context, commit), None
    chat = load_chat(folder, config)
    if teacher.url and will_run:
        with connect_teacher(teacher) as endpoint:
            context = endpoint.probe(chat.tokenizer, config.opd.teacher_top_k)
    size = usable_vocabulary(folder, chat, shape.vocab_size) if shape else len(chat.tokenizer)
    return TeacherSpec(folder, shape, size, end_tokens(folder, chat), context, commit), chat


def check_pairing(
    config: RunConfig, translator: Translator, spec: TeacherSpec, example: Example, longest: int
) -> list[str]:
    """Refuses a teacher that could not teach this student, and returns warnings."""
    warnings = []
    if not translator.is_direct:
        if config.opd.loss == "forward_kl":
            raise KeyRefused(
                "opd.loss",
                "forward_kl compares tokens one by one, but the teacher's tokenizer is not the "
                "student's. Set opd.loss=reverse_kl, or use a teacher of the student's family.",
            )
        warnings.append(
            "The teacher's tokenizer is not the student's, so tokens are matched by their bytes. "
            "The metric teacher_coverage is the share that get a signal."
        )
    try:
        translator.translate(example.tokens, example.messages, example.tools, example.tokens[-1:])
    except FlashError as error:
        raise KeyRefused("teacher.model", str(error)) from None
    if spec.context_length and longest >= spec.context_length:
        warnings.append(
            f"A prompt and its completion can take {longest:,} tokens, and the teacher reads "
            f"{spec.context_length:,}. Longer ones get no signal."
        )
    return warnings
