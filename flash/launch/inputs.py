"""Reads and measures everything a run is made from, short of the model's weights."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from flash.config.algorithms import algorithm_spec
from flash.config.load import LoadedConfig
from flash.config.rules import episode_keys, idle_keys, needs_distributions, token_limit
from flash.config.schema import RunConfig
from flash.data.cache import prepare_or_reuse
from flash.data.chat import Chat
from flash.data.order import steps_per_epoch
from flash.data.prepare import PreparedData, prepare_data
from flash.data.store import Example
from flash.environments.episodes.renderer import TurnRenderer
from flash.environments.episodes.spec import EpisodeSpec, episode_spec
from flash.errors import FlashError, InputError, KeyRefused
from flash.launch.chat import read_chat
from flash.launch.observer import OnRows
from flash.models.adapter_spec import (
    AdapterSpec,
    other_base_warnings,
    other_commit_warnings,
    other_quantization_warnings,
)
from flash.models.facts import ModelShape
from flash.models.files import commit_of, has_weights, locate_model
from flash.models.quantized.cache import QuantizedCopy
from flash.models.tokenizer import (
    end_tokens,
    has_tokenizer,
    load_chat,
    stop_tokens,
    unread_template_kwargs,
    usable_vocabulary,
)
from flash.plan.facts import Workload
from flash.plan.refusals import check_workload
from flash.plan.settings import relevant_pins
from flash.remote.hosting import host_folder
from flash.runs.directory import RunDirectory
from flash.runs.failures import explaining_a_full_disk
from flash.runs.job import TeacherSpec
from flash.runs.setup import read_plan
from flash.teachers.endpoint import connect_teacher
from flash.teachers.translation import Translator
from flash.trainer.loss import HasLoss

# Ray's sockets live in the scratch folder, and a socket's path holds about 100 bytes.
LONGEST_TEMP_FOLDER = 16


@dataclass(frozen=True)
class Inputs:
    model_folder: Path
    shape: ModelShape
    adapter: AdapterSpec
    teacher: TeacherSpec | None
    workload: Workload
    steps: int
    vocab_size: int
    end_tokens: list[int]
    chat: Chat | None
    data: PreparedData | None
    """Both are None only when planning for a model that came without its tokenizer."""
    warnings: list[str]
    chat_template: str | None = None
    """In place of the model's own."""
    quantized: QuantizedCopy | None = None
    """What is loaded in place of `model_folder`."""

    def pinned(self, config: RunConfig) -> RunConfig:
        """The config with the commits that were read, in place of branches that may move."""
        teacher = config.teacher
        if self.teacher:
            teacher = teacher.model_copy(update={"revision": self.teacher.revision})
        return config.model_copy(
            update={"revision": self.adapter.base_revision, "teacher": teacher}
        )


@contextmanager
def scratch_folder() -> Iterator[Path]:
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= LONGEST_TEMP_FOLDER else "/tmp"
    advice = "Free some space, or set TMPDIR to another folder."
    with (
        explaining_a_full_disk(f"Working files in {parent} cannot be written", advice),
        tempfile.TemporaryDirectory(prefix="flash-", dir=parent, ignore_cleanup_errors=True) as f,
    ):
        yield Path(f)


@contextmanager
def placed_refusals(loaded: LoadedConfig) -> Iterator[None]:
    """Adds the file and line to a refusal that names a key."""
    try:
        yield
    except KeyRefused as refusal:
        raise loaded.origins.refuse(refusal.key, str(refusal)) from None


def read_inputs(
    loaded: LoadedConfig, scratch: Path, will_run: bool = True, on_rows: OnRows | None = None
) -> Inputs:
    with placed_refusals(loaded):
        return _read_inputs(loaded, scratch, will_run, on_rows)


def _read_inputs(
    loaded: LoadedConfig, scratch: Path, will_run: bool, on_rows: OnRows | None
) -> Inputs:
    algorithm, config = loaded.algorithm, loaded.config
    folder = locate_model(config.model, revision=config.revision)
    commit, warnings = commit_of(config.model, folder), idle_keys(algorithm, config)
    # These import torch, which a wrong model name need not wait for.
    from flash.models.lora import resolve_adapter
    from flash.models.quantized.choice import choose_quantization, decoding_warnings
    from flash.models.shape import build_skeleton, read_image_shape, read_shape

    skeleton = build_skeleton(folder, config.trust_remote_code)
    shape = read_shape(skeleton, Path(config.model).name)
    shape, quantized = choose_quantization(
        skeleton, shape, config.model, folder, config.quantization
    )
    resumed = _resumed_targets(config)
    adapter = resolve_adapter(skeleton, config.lora, resumed).on_base(commit, shape)
    if adapter.vllm_problem:
        warnings.append(f"{adapter.vllm_problem} To use vLLM, run 'flash export --merge' first.")
    warnings += other_base_warnings(adapter, config.model)
    warnings += other_commit_warnings(adapter, config.model) + other_quantization_warnings(adapter)
    if will_run and Path(config.model).is_absolute() and not has_weights(folder):
        warnings.append(f"{folder} has no weights, which training will need.")
    spec = algorithm_spec(algorithm)
    teacher, their_chat = read_teacher(config, will_run) if spec.has_teacher else (None, None)
    warnings += decoding_warnings(shape)
    warnings += decoding_warnings(teacher.shape if teacher else None, "teacher.")
    chat, data, vocab_size, ends, rollout = None, None, shape.vocab_size, [], config.rollout
    longest = rollout.max_prompt_tokens if spec.generates else config.train.max_tokens
    episodes, template = episode_spec(algorithm, config, loaded.origins.snapshot), None
    if will_run or has_tokenizer(folder):
        chat, template, told = read_chat(
            folder, config, will_run and not spec.generates, bool(resumed)
        )
        vocab_size = usable_vocabulary(folder, chat, shape.vocab_size)
        ends = end_tokens(folder, chat) + stop_tokens(chat, rollout.stop)
        # A remote worker gets the data at a new path each time, so it could reuse nothing.
        prepare = prepare_data if host_folder() else prepare_or_reuse
        holds_state = bool(episodes and episodes.holds_state)
        data = prepare(config, chat, scratch, algorithm, holds_state, on_rows, bool(resumed))
        longest = max(split.measures.longest for split in data.splits)
        warnings += told + data.warnings + unread_template_kwargs(chat, config)
    else:
        warnings.append(f"{folder} has no tokenizer, so this assumes rows of {longest:,} tokens.")
    if episodes:
        longest = rollout.max_prompt_tokens  # Tools and the environment's start() add to a prompt.
        warnings += _check_calls(TurnRenderer(chat, ends), episodes, will_run) if chat else []
    elif spec.generates and (idle := episode_keys(config)):
        warnings.append(f"With no tools and no Environment class, this run ignores {idle}.")
    short = shape.short_context
    if spec.generates and short and token_limit(algorithm, config) > short:
        # The limits choose the rotary frequencies, so that no later command's data changes them.
        longest = max(longest, short + 1 - rollout.max_completion_tokens)
    answers = 2 if spec.data == "pairs" else 1
    sequences = answers * data.train.measures.rows if data else 0
    workload = Workload(
        rollout.prompts_per_step if spec.generates else config.train.batch_size,
        rollout.group_size if spec.generates else answers,
        longest,
        rollout.max_completion_tokens if spec.generates else 0,
        adapter.rank,
        adapter.parameters,
        teacher=teacher.shape if teacher else None,
        needs_distributions=needs_distributions(algorithm, config),
        needs_reference=cast(HasLoss, spec).loss(config).needs_reference,
        # Episodes never outnumber a step's, since each holds an environment.
        held_out_rows=data.eval.measures.rows if data and data.eval and not episodes else 0,
        runs_ahead=bool(rollout.run_ahead) and not episodes,
        mean_prompt_tokens=data.train.measures.tokens // sequences if data else None,
        compared_sequences=answers,
        trains_by_group=spec.trains_by_group(config),
        groups_share_prompts=spec.generates and not episodes,
    )
    if data and spec.data == "pairs":
        most = max(split.measures.most_sequences for split in data.splits)
        workload = replace(workload, compared_sequences=most)
    if data and (image := data.largest_image):
        shape = read_image_shape(skeleton, shape.name)
        workload = replace(
            workload,
            has_images=True,
            images_per_prompt=max(split.measures.most_images for split in data.splits),
            image_tokens=len(image.expansion.tokens),
        )
    check_workload(shape, workload, relevant_pins(config.engine, workload.generates))
    if teacher and their_chat and chat and data:
        translator = teacher.translator(chat, ends, their_chat)
        (example,) = data.train.examples.take([0])
        warnings += check_pairing(config, translator, teacher, example, workload.sequence_tokens)
    steps = _steps(config, workload, data)
    return Inputs(
        folder,
        shape,
        adapter,
        teacher,
        workload,
        steps,
        vocab_size,
        ends,
        chat,
        data,
        warnings,
        template,
        quantized,
    )


def _resumed_targets(config: RunConfig) -> list[str]:
    """Only a resume has an output that holds a plan."""
    plan = read_plan(RunDirectory(Path(config.output))) if config.output else {}
    return list(plan.get("adapter", {}).get("targets", []))


def _check_calls(renderer: TurnRenderer, episodes: EpisodeSpec, will_run: bool) -> list[str]:
    """A plan runs none of the user's code, so it cannot tell whether an Environment has tools."""
    if episodes.names_tools:
        return renderer.check_calls()
    try:
        renderer.check_calls()
    except InputError as error:
        return [] if will_run else [f"Training will refuse tools in {episodes}. {error}"]
    return []


def _steps(config: RunConfig, workload: Workload, data: PreparedData | None) -> int:
    train, rows = config.train, data.train.measures.rows if data else workload.prompts_per_step
    # SFT trains on every row, so its last step of an epoch may be short.
    per_epoch = steps_per_epoch(
        rows, workload.prompts_per_step, keep_partial=not workload.generates
    )
    steps = train.steps or train.epochs * per_epoch
    if data and train.warmup_steps > steps:
        raise KeyRefused(
            "train.warmup_steps",
            f"a warm-up of {train.warmup_steps} steps outlasts the run's {steps}. Lower it.",
        )
    return steps


def read_teacher(config: RunConfig, will_run: bool) -> tuple[TeacherSpec, Chat | None]:
    """An endpoint is asked only for a run, so that a plan can be made anywhere."""
    from flash.models.quantized.choice import choose_quantization
    from flash.models.shape import build_skeleton, read_shape

    teacher, shape, context, copy = config.teacher, None, None, None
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
        skeleton = build_skeleton(folder, config.trust_remote_code)
        shape = read_shape(skeleton, Path(teacher.model).name)
        shape, copy = choose_quantization(
            skeleton, shape, teacher.model, folder, teacher.quantization, "teacher."
        )
        context = shape.context_length
    if not will_run and not has_tokenizer(folder):
        return TeacherSpec(folder, shape, 0, [], context, commit, copy), None
    chat = load_chat(folder, config)
    if teacher.url and will_run:
        with connect_teacher(teacher) as endpoint:
            context = endpoint.probe(chat.tokenizer, config.opd.teacher_top_k)
    size = usable_vocabulary(folder, chat, shape.vocab_size) if shape else len(chat.tokenizer)
    return TeacherSpec(folder, shape, size, end_tokens(folder, chat), context, commit, copy), chat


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
