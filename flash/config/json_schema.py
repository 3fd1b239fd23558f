"""The config's JSON Schema. It allows all the short forms that the loader does."""

import json
from typing import Any

from flash.config.schema import ALGORITHM_DEFAULTS, SECTIONS, RunConfig

# pydantic leaves a bound under its own name where a validator wraps the number.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def json_schema() -> dict[str, Any]:
    schema = RunConfig.model_json_schema()
    definitions = schema["$defs"]
    for name, section in SECTIONS.items():
        own = definitions.pop(section.__name__)
        for key, field in own["properties"].items():
            for algorithm, defaults in ALGORITHM_DEFAULTS.items():
                if key in defaults.get(name, {}):
                    field["description"] += (
                        f" {algorithm.upper()}'s default: {defaults[name][key]}."
                    )
        # A section whose keys are all commented out reads as null.
        types = ["object"] if "required" in own else ["object", "null"]
        schema["properties"][name] = _mended(own) | {"type": types}
    for name in schema["properties"].keys() - SECTIONS.keys():
        schema["properties"][name] = _mended_field(schema["properties"][name])
    draft = "http://json-schema.org/draft-07/schema#"
    return {"$schema": draft, **schema, "title": "Flash config"}


def json_schema_text() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"


def _mended(section: dict[str, Any]) -> dict[str, Any]:
    fields = {name: _mended_field(field) for name, field in section["properties"].items()}
    return section | {"properties": fields}


def _mended_field(field: dict[str, Any]) -> dict[str, Any]:
    field = {_BOUNDS.get(key, key): value for key, value in field.items() if key != "title"}
    if "description" in field:
        field["description"] = " ".join(field["description"].split())
    if "anyOf" in field:
        field["anyOf"] = [_mended_field(choice) for choice in field["anyOf"]]
    if field.get("type") == "array":
        notes = {key: field.pop(key) for key in ("description", "default") if key in field}
        return notes | {"anyOf": [field, field["items"]]}
    return field
