"""The parts that `environment` can name, each with its options."""

import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    model_serializer,
    model_validator,
)

from flash.config import split_environment as split_environment
from flash.config.fields import Float, Int, Section, Text

TASK_PREFIX = "reasoning-gym:"
LIBRARY_PREFIXES = ("verifiers:", "openenv:")
GENERATED = (TASK_PREFIX, *LIBRARY_PREFIXES)
"""How the name of an environment that brings its own rows starts."""
RANKING_SECONDS = 100.0


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    return pattern


Pattern = Annotated[Text, AfterValidator(_compiles)]


class Part(Section):
    use: Text
    """`file.py`, `file.py:function`, a built-in, or `reasoning-gym:TASK`."""
    weight: Float = 1.0


class FunctionPart(Part):
    kwargs: dict[str, JsonValue] = {}
    style: Literal["native", "trl", "verl"] | None = None
    """Unset: the signature tells."""


class AnswerPart(Part):
    column: Text = "answer"


class ExactMatchPart(AnswerPart):
    extract: Pattern | None = None
    ignore_case: bool = False


class RegexPart(Part):
    pattern: Pattern


class JsonSchemaPart(Part):
    # pydantic's own class has an attribute called `schema`.
    model_config = ConfigDict(serialize_by_alias=True)

    definition: JsonValue = Field(None, alias="schema")
    """The schema, or the path of a file that holds it."""
    column: Text | None = None


class JudgePart(Part):
    url: Text
    model: Text
    rubric: Text | None = None
    """What each completion is marked by, alone."""
    goal: Text | None = None
    """In place of `rubric`: what a group's completions are ranked by, against each other."""
    seed: Int = Field(0, ge=0, lt=2**31)
    structured: bool = False
    """Whether the server is to hold the reply to a JSON schema of the marks."""
    api_key_env: Text | None = None
    column: Text | None = None
    kwargs: dict[str, JsonValue] = {}
    timeout_seconds: Float = Field(25.0, gt=0, le=86_400)
    max_retries: Int = Field(3, ge=0, le=100)

    @model_validator(mode="before")
    @classmethod
    def _allow_for_a_group(cls, values: Any) -> Any:
        has_goal = isinstance(values, dict) and values.get("goal")
        return {"timeout_seconds": RANKING_SECONDS} | values if has_goal else values

    @model_validator(mode="after")
    def _has_one_standard(self) -> Self:
        if (self.rubric is None) == (self.goal is None):
            raise ValueError(
                "should have either 'goal', to rank a group's completions against each other, or "
                "'rubric', to mark each alone"
            )
        return self

    @model_serializer(mode="wrap")
    def _without_idle_keys(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """A resume compares this with what the run recorded, perhaps before they existed."""
        is_used = {"goal": self.goal, "seed": self.goal, "structured": self.structured}
        return {key: value for key, value in dump(self).items() if is_used.get(key, True)}


class TaskPart(Part):
    kwargs: dict[str, JsonValue] = {}
    rows: Int = Field(2000, ge=1)
    eval_rows: Int = Field(200, ge=1)
    seed: Int = Field(0, ge=0, lt=2**31)

    @property
    def task(self) -> str:
        return self.use.removeprefix(TASK_PREFIX)


class LibraryPart(Part):
    """An environment of another library, which plays whole episodes and scores them."""

    kwargs: dict[str, JsonValue] = {}
    rows: Int | None = Field(None, ge=1)

    @property
    def target(self) -> str:
        return self.use.partition(":")[2]


class VerifiersPart(LibraryPart):
    python: Text | None = None


class OpenEnvPart(LibraryPart):
    pass


BUILT_INS: dict[str, type[Part]] = {
    "gsm8k": AnswerPart,
    "math": AnswerPart,
    "exact_match": ExactMatchPart,
    "regex": RegexPart,
    "multiple_choice": AnswerPart,
    "json_schema": JsonSchemaPart,
    "judge": JudgePart,
}
_PREFIXED: dict[str, type[Part]] = dict(
    zip(GENERATED, (TaskPart, VerifiersPart, OpenEnvPart), strict=True)
)
_KINDS: list[type[Part]] = [FunctionPart, *_PREFIXED.values(), *BUILT_INS.values()]
PART_KINDS = {f"<{kind.__name__}>": kind for kind in _KINDS}
"""By the tag that pydantic puts in an error's place."""


def part_kind(use: object) -> type[Part]:
    prefix = "".join(str(use).partition(":")[:2])
    return _PREFIXED.get(prefix) or BUILT_INS.get(str(use), FunctionPart)


def part_name(use: str) -> str:
    """Its function's, task's or file's name, as a key on the command line can spell it."""
    if use.startswith(LIBRARY_PREFIXES):
        return use.partition(":")[0]
    file, name = split_environment(use)
    return re.sub(r"[^\w-]+", "_", name or PurePath(file).stem) or "reward"


def options(kind: type[Part]) -> list[str]:
    return [field.alias or name for name, field in kind.model_fields.items()]


def _tag(part: Any) -> str:
    use = part.get("use") if isinstance(part, dict) else part.use
    return f"<{part_kind(use).__name__}>"


AnyPart = Annotated[
    Annotated[FunctionPart, Tag("<FunctionPart>")]
    | Annotated[AnswerPart, Tag("<AnswerPart>")]
    | Annotated[ExactMatchPart, Tag("<ExactMatchPart>")]
    | Annotated[RegexPart, Tag("<RegexPart>")]
    | Annotated[JsonSchemaPart, Tag("<JsonSchemaPart>")]
    | Annotated[JudgePart, Tag("<JudgePart>")]
    | Annotated[VerifiersPart, Tag("<VerifiersPart>")]
    | Annotated[OpenEnvPart, Tag("<OpenEnvPart>")]
    | Annotated[TaskPart, Tag("<TaskPart>")],
    Discriminator(_tag),
]
