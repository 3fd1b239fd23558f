"""Which model each revision key belongs to."""

from collections.abc import Mapping
from typing import Any

REVISION_KEYS = ("revision", "teacher.revision")


def revised_models(values: Mapping[str, Any]) -> dict[str, Any]:
    """The model that each of `REVISION_KEYS` applies to, in nested values that may be unchecked."""
    teacher = values.get("teacher")
    teacher = teacher if isinstance(teacher, Mapping) else {}
    return {
        "revision": values.get("model"),
        "teacher.revision": teacher.get("tokenizer") or teacher.get("model"),
    }


def folder_has_no_revision(key: str, folder: str) -> str:
    return (
        f"{key} is for a model on the Hub, but {folder} is a folder. Remove {key}, or use the "
        "model's Hub name."
    )
