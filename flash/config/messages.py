"""pydantic's validation errors, reworded to name the place, the cause and the fix."""

import json

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from flash.config.origins import Origins
from flash.config.schema import KEYS, SECTIONS, RunConfig
from flash.errors import InputError, suggest

_EXAMPLES = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data.train": "train.jsonl"}
_EXPECTED = {
    "int_type": "should be a whole number",
    "int_parsing": "should be a whole number",
    "int_from_float": "should be a whole number",
    "float_type": "should be a number",
    "float_parsing": "should be a number",
    "bool_type": "should be true or false",
    "bool_parsing": "should be true or false",
    "string_type": "should be text (put it in quotes)",
    "string_too_short": "should not be empty",
    "too_short": "should not be empty",
    "list_type": "should be a list",
    "dict_type": "should hold keys and values",
}


def explain(error: ValidationError, origins: Origins) -> InputError:
    problems = []
    for detail in error.errors():
        key = ".".join(map(str, detail["loc"]))
        problems.append(f"{origins.place(key)}: {_problem(key, detail)}")
    return InputError("\n".join(problems))


def _problem(key: str, detail: ErrorDetails) -> str:
    kind, given = detail["type"], detail["input"]
    if kind in ("extra_forbidden", "invalid_key"):
        return f"unknown key '{key}'. {_known_instead(key)}"
    if kind == "missing":
        return f"'{key}' is missing. Add it, or pass {key}={_EXAMPLES.get(key, 'VALUE')}."
    if kind == "model_type":
        keys = ", ".join(SECTIONS[key].model_fields)
        return f"'{key}' is a section, so it should hold keys and values. Its keys are: {keys}."
    expected = _EXPECTED.get(kind) or detail["msg"].removeprefix("Value error, ")
    shown = json.dumps(given, default=str, ensure_ascii=False)[:80]
    return f"'{key}' {expected.removeprefix('Input ')}, but is {shown}."


def _known_instead(key: str) -> str:
    section, _, name = key.partition(".")
    if not name or section not in SECTIONS:
        section, name = "", key
    siblings = SECTIONS.get(section, RunConfig).model_fields
    if key in KEYS:
        return "Write it as a key inside its section."
    elsewhere = [known for known in KEYS if known.rpartition(".")[2] == name]
    if elsewhere:
        return f"Did you mean '{elsewhere[0]}'?"
    return suggest(name, siblings) or suggest(key, KEYS, f"Known here: {', '.join(siblings)}.")
