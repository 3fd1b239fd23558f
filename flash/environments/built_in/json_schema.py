"""`json_schema`: is the completion JSON that the schema accepts?"""

import json
import re
from pathlib import Path
from typing import Any, NoReturn

from flash.config.documents import read_document
from flash.config.reward_parts import JsonSchemaPart
from flash.data.cells import is_empty, unpacked
from flash.data.reasoning import whole_and_answer
from flash.environments.built_in import library
from flash.environments.scorer import Check
from flash.environments.scores import CannotScore
from flash.errors import InputError

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def load(part: JsonSchemaPart, key: str) -> Check:
    library("jsonschema", key, "jsonschema")
    if part.column:
        return Check(_fits_own_schema, part.column)
    schema: Any = {} if part.definition is None else part.definition
    if isinstance(schema, str):
        schema = read_document(Path(schema)).values
    try:
        validator = _validator(schema)
    except CannotScore as error:
        raise InputError(f"{key}.schema: {error}") from None
    return Check(lambda completion: _fits(completion, validator))


def _fits_own_schema(completion: str, schema: Any) -> bool | None:
    if is_empty(schema) and schema != {}:
        return None
    return _fits(completion, _validator(unpacked(schema)))


def _fits(completion: str, validator: Any) -> bool:
    for text in whole_and_answer(completion):
        fenced = _FENCED.fullmatch(text.strip())
        try:
            value = json.loads(fenced[1] if fenced else text, parse_constant=_not_json)
        except (ValueError, RecursionError):
            continue
        return bool(validator.is_valid(value))
    return False


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def _validator(schema: Any) -> Any:
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema, dict | bool):
        raise CannotScore(f"The schema should hold keys and values, but is {schema!r:.80}.")
    has_dialect = isinstance(schema, dict) and isinstance(schema.get("$schema"), str)
    kind = validator_for(schema if has_dialect else {}, Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise CannotScore(f"The schema is wrong at {error.json_path}: {error.message}.") from None
    # Without a registry of its own, jsonschema downloads whatever a $ref names.
    registry: Registry[Any] = Registry()
    root = Resource.from_contents(schema, DRAFT202012)
    _check_references(root, registry.resolver_with_root(root))
    return kind(schema, registry=registry)


def _check_references(resource: Any, resolver: Any) -> None:
    from referencing.exceptions import Unresolvable

    reference = resource.contents.get("$ref") if isinstance(resource.contents, dict) else None
    try:
        if isinstance(reference, str):
            resolver.lookup(reference)
    except Unresolvable:
        raise CannotScore(
            f"The schema refers to {reference!r:.200}, which is not inside it. Flash fetches no "
            "schema: copy that one into $defs."
        ) from None
    for inner in resource.subresources():
        _check_references(inner, resolver.in_subresource(inner))
