"""Checks on the commit that a Hub model comes from."""

import json
import re
from pathlib import Path

from flash.models.adapter_spec import CONFIG_FILE, AdapterSpec

# Another tool's adapter may name a branch or tag, which does not say what it was trained on.
_COMMIT = re.compile(r"[0-9a-f]{7,40}")


def other_commit_warnings(adapter: AdapterSpec, model: str) -> list[str]:
    """For an earlier adapter that was trained on this model, but at another commit."""
    if adapter.init_from is None or adapter.base_revision is None:
        return []
    saved = json.loads(Path(adapter.init_from, CONFIG_FILE).read_bytes())
    earlier = str(saved.get("revision"))
    is_comparable = saved.get("base_model_name_or_path") == model and _COMMIT.fullmatch(earlier)
    if not is_comparable or adapter.base_revision.startswith(earlier):
        return []
    return [
        f"The adapter was trained on another commit of {model} than {adapter.base_revision}, "
        f"which is in use. To use its own, set revision={earlier}."
    ]
