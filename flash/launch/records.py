"""What a run writes down about its config and inputs, so that a resume can tell if they changed."""

import zlib
from pathlib import Path
from typing import Any

from flash.config.algorithms import algorithm_spec
from flash.config.documents import dump_yaml
from flash.config.paths import part_file, split_environment, tool_files
from flash.config.reward import RewardSpec, parts_of
from flash.config.reward_parts import Part
from flash.config.rules import reward_of
from flash.config.schema import SECTIONS, VARIANTS, RunConfig
from flash.data.prepare import Split
from flash.launch.planning import PlannedRun
from flash.redact import redact_values
from flash.runs.checkpoints import checksum
from flash.runs.directory import now
from flash.runs.job import Job
from flash.runs.jsonl import Record

INPUTS_FILE = "inputs.json"
SAMPLED_PIECES = 64
PIECE_BYTES = 1 << 14


def write_setup(job: Job, planned: PlannedRun) -> None:
    # This config repeats the run when given a new output.
    job.run.write_text("config.yaml", dump_yaml(_resolved_values(job)))
    job.run.write_json("plan.json", planned.as_json())


def first_record(algorithm: str, model: Record, backend: str, steps: int) -> Record:
    """run.json, as a new run begins it."""
    return {
        "algorithm": algorithm,
        **model,
        "backend": backend,
        "steps": steps,
        "created": now(),
        "attempts": [{"started": now(), "state": "running", "from_step": 0}],
    }


def model_record(algorithm: str, config: RunConfig) -> Record:
    """run.json's fields for the model, from a config that is pinned."""
    teacher = config.teacher.revision if algorithm_spec(algorithm).has_teacher else None
    return {"model": config.model, "revision": config.revision, "teacher_revision": teacher}


def fingerprints(job: Job) -> Record:
    teacher: int | str | None = None
    if job.teacher:
        is_local = job.teacher.shape is not None
        teacher = weights_checksum(job.teacher.folder) if is_local else job.config.teacher.model
    prints: Record = redact_values(
        {
            "config": dotted(_resolved_values(job)),
            "data.train": _data(job.data.train),
            "data.eval": _data(job.data.eval),
            "model": weights_checksum(job.model_folder),
            "teacher.model": teacher,
            "environment": _reward(reward_of(job.algorithm, job.config)),
            "tools": list(map(checksum, tool_files(job.config))),
        }
    )
    return prints


def config_values(config: RunConfig) -> Record:
    values = config.model_dump(mode="json")
    # Written out, these would outrank a different variant given on top of this file.
    preset = VARIANTS[config.grpo.variant]
    values["grpo"] |= {key: None for key in preset if values["grpo"][key] == preset[key]}
    return dict(redact_values(values))


def dotted(values: Record) -> Record:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if key in SECTIONS and isinstance(value, dict):
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat[key] = value
    return flat


def _resolved_values(job: Job) -> Record:
    values, adapter = config_values(job.config), job.adapter
    if adapter.init_from:
        values["lora"] |= {"rank": adapter.rank, "alpha": adapter.alpha, "targets": adapter.targets}
    return values


def _data(split: Split | None) -> Record | None:
    if split is None:
        return None
    measures = split.measures
    sums = {"content": measures.rows_checksum, "rendering": measures.tokens_checksum}
    return {"rows": measures.rows, **sums}


def weights_checksum(folder: Path) -> int:
    """Pieces from all over the files, which tell two models apart without reading either whole."""
    value = 0
    for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for piece in range(SAMPLED_PIECES):
                file.seek(size * piece // SAMPLED_PIECES)
                value = zlib.crc32(file.read(PIECE_BYTES), value)
    return value


def _reward(spec: str | RewardSpec | None) -> str | Record | None:
    if spec is None:
        return None
    if isinstance(spec, str):
        return _part(*parts_of(spec).values())["use"]
    parts = {name: _part(part) for name, part in parts_of(spec.environment).items()}
    return {"parts": parts, "conversational": spec.conversational}


def _part(part: Part) -> Record:
    """A file counts by what it holds, so that it may move."""
    values = part.model_dump(mode="json")
    if file := part_file(part):
        key = "schema" if "schema" in values else "use"
        values[key] = f"{checksum(file)}:{split_environment(part.use)[1] or ''}"
    return values
