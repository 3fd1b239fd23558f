"""Prints docs/config.md from the schema: `make docs`."""

import json
from typing import Any

from flash.config.algorithms import own_defaults
from flash.config.fields import Section
from flash.config.schema import SECTIONS, VARIANTS, RunConfig

_INTRODUCTION = """\
# Config

<!-- Generated from flash/config/schema.py by `make docs`. -->

A config is a YAML, TOML or JSON file. Without a name, Flash reads `./flash.yaml`, then
`./config.yaml`. `key=value` pairs after it win over the file:

```sh
flash train grpo flash.yaml train.steps=50 rollout.stop='["</answer>"]'
```

Paths in a file are relative to that file, and paths on the command line to the current folder.
`key=null` unsets an optional key. Unknown keys, duplicate keys, wrong types, missing files and
impossible combinations are refused with exit code 2, before any weights load. For a common key of
TRL, Axolotl or verl, such as `max_steps` or `num_generations`, the message names Flash's own.

An editor can [check and complete](editors.md) a config as you type.
"""
_TYPE_NAMES = {"string": "text", "array": "list of text", "object": "mapping", "boolean": "bool"}
_SIGNS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_SIGNS |= {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def reference() -> str:
    parts = [_INTRODUCTION, "## Top level\n", _table(RunConfig)]
    for name, section in SECTIONS.items():
        parts += [f"## `{name}`\n", f"{section.__doc__}\n", _table(section, name)]
        if name == "grpo":
            parts.append(_variants())
    return "\n".join(parts)


def _table(section: type[Section], section_name: str = "") -> str:
    properties = section.model_json_schema()["properties"]
    rows = ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    for name, field in section.model_fields.items():
        if section is RunConfig and name in SECTIONS:
            continue
        default = "" if field.default is None else f"`{json.dumps(field.default, default=str)}`"
        meaning = " ".join((field.description or "").split())
        shown = "required" if field.is_required() else default.replace('"', "")
        for algorithm, own in own_defaults(section_name, name).items():
            shown += f"; {algorithm.upper()} `{own}`"
        rows.append(f"| `{name}` | {_values(properties[name])} | {shown} | {meaning} |")
    return "\n".join(rows) + "\n"


def _values(schema: dict[str, Any]) -> str:
    schema = schema | schema.get("anyOf", [{}])[0]
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    bounds = ", ".join(f"{sign} {schema[key]}" for key, sign in _SIGNS.items() if key in schema)
    return f"{_TYPE_NAMES.get(schema['type'], schema['type'])} {bounds}".strip()


def _variants() -> str:
    keys = list(VARIANTS["grpo"])
    rows = [["`variant`", *(f"`{key}`" for key in keys)], ["---"] * (len(keys) + 1)]
    rows += [[f"`{name}`", *map(str, preset.values())] for name, preset in VARIANTS.items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    print(reference(), end="")
