"""Turns a typed function into a tool: a schema for the model, and a check of its arguments."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from flash.config.paths import split_environment
from flash.data.call_forms import ToolCall
from flash.environments.user_code import import_file, public_functions
from flash.errors import InputError, first_line, suggest

_SECTION = re.compile(r"^(?:Args|Arguments|Parameters|Returns|Raises|Examples?):\s*$", re.MULTILINE)


class BadCall(Exception):
    """Its message goes to the model."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    function: Callable[..., Any]
    checker: type[BaseModel] | None = None
    """None where a server checks the arguments."""
    is_method: bool = False

    @property
    def schema(self) -> dict[str, Any]:
        described = {"name": self.name, "description": self.description}
        return {"type": "function", "function": described | {"parameters": self.parameters}}

    def arguments(self, call: ToolCall) -> dict[str, Any]:
        given = call.with_types(self.parameters).arguments
        if self.checker is None:
            return given
        try:
            checked = self.checker.model_validate(given)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise BadCall(f"bad arguments for {self.name}. {'; '.join(faults)}") from None
        fields = self.checker.model_fields
        return {str(fields[key].alias): getattr(checked, key) for key in checked.model_fields_set}


def function_tool(function: Callable[..., Any], is_method: bool = False) -> Tool:
    name = getattr(function, "__name__", None)
    if not callable(function) or name is None or not name.isidentifier():
        raise InputError(f"The tool {function!r:.80} is not a named function. Write it with def.")
    summary, *sections = _SECTION.split(inspect.getdoc(function) or "", maxsplit=1)
    try:
        parameters = list(inspect.signature(function).parameters.values())[is_method:]
        hints = get_type_hints(function, include_extras=True)
        # Under aliases, since pydantic keeps names such as `schema` and `json` for itself.
        fields: dict[str, Any] = {
            f"argument_{index}": _field(parameter, hints, "".join(sections))
            for index, parameter in enumerate(parameters)
        }
        options = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        checker = create_model(name, __config__=options, **fields)
        schema = checker.model_json_schema(schema_generator=_Untitled)
    except (NameError, TypeError, ValueError, PydanticUserError) as error:
        raise InputError(
            f"The tool {name} has no schema: {first_line(error)}. Give each argument a name and a "
            "type that JSON can hold, such as str, int, list[str] or a pydantic model."
        ) from None
    schema = {
        key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema
    }
    return Tool(name, " ".join(summary.split()), schema, function, checker, is_method)


def file_tools(spec: str) -> list[Tool]:
    """`file.py:name` is that function, and `file.py` all its public ones."""
    source, name = split_environment(spec)
    module = import_file(Path(source))
    own = public_functions(module)
    if name and not hasattr(module, name):
        advice = suggest(name, own, f"It defines: {', '.join(own) or 'none'}.")
        raise InputError(f"{source}: has no function '{name}'. {advice}")
    if not (name or own):
        raise InputError(f"{source}: has no public function to offer as a tool. Add one.")
    return [function_tool(getattr(module, key)) for key in ([name] if name else own)]


def _field(parameter: inspect.Parameter, hints: dict[str, Any], notes: str) -> tuple[Any, Any]:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"'{parameter}' cannot be given by name")
    if parameter.name not in hints:
        raise TypeError(f"'{parameter.name}' has no type")
    note = re.search(rf"^( *){parameter.name}(?: \(.*\))?: *(.*(?:\n\1 +.*)*)", notes, re.MULTILINE)
    described: dict[str, Any] = {"description": " ".join(note[2].split())} if note else {}
    default = ... if parameter.default is parameter.empty else parameter.default
    return hints[parameter.name], Field(default, alias=parameter.name, **described)


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
