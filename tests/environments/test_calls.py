import json
from typing import Annotated, Literal

import pytest
from flash.environments.episodes.calls import Call, parse_calls
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from flash.environments.episodes.tools import BadCall, function_tool
from flash.errors import InputError

PIECES = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<function=f>", "{", "[" * 999, '"']
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.sampled_from(PIECES[:2]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
CALLS = st.builds(Call, st.text(), st.dictionaries(st.text(), VALUES, max_size=3))


@given(st.lists(CALLS, max_size=3), st.sampled_from(["", "\n", " Let me see. "]))
def test_written_calls_are_read_back(calls, filler):
    bodies = (json.dumps({"name": call.name, "arguments": call.arguments}) for call in calls)
    text = filler.join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)

    assert parse_calls(filler + text) == calls


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5)).map("".join))
def test_no_text_gives_more_calls_than_it_opens(text):
    assert len(parse_calls(text)) <= text.count("<tool_call>")


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ('{"name": "f", "parameters": {"a": 1}}', [Call("f", {"a": 1})]),
        ('[{"name": "f", "arguments": "{\\"a\\": 1}", "id": "1"}]', [Call("f", {"a": 1})]),
        ('<tool_call>{"name": "f"}', [Call("f")]),
        (
            "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
            [Call("f", {"a": "1"}, is_untyped=True)],
        ),
        ('{"name": "Ada", "age": 36}', []),
        ('<think><tool_call>{"name": "f"}</tool_call></think>No.', []),
    ],
)
def test_each_familys_form_is_read(text, calls):
    assert parse_calls(text) == calls


@pytest.mark.parametrize("body", ["{oops}", "[]", '{"name": 3}', '{"name": "f", "arguments": 1}'])
def test_a_malformed_call_says_how_to_write_one(body):
    (call,) = parse_calls(f"<tool_call>{body}</tool_call>")

    assert '<tool_call>{"name"' in call.problem


class Place(BaseModel):
    city: str


def weather(
    place: Place,
    schema: Literal["C", "F"] = "C",
    *,
    days: Annotated[int, Field(ge=1, description="How far ahead.")] = 1,
    note: str | None = None,
):
    """The forecast,
    briefly.

    Args:
        place: Where, over
            two lines.
        schema (str): The unit.
    """


def test_a_schema_comes_from_the_signature_and_the_docstring():
    described = function_tool(weather).schema["function"]
    properties = described["parameters"]["properties"]

    assert (described["name"], described["description"]) == ("weather", "The forecast, briefly.")
    assert described["parameters"]["required"] == ["place"]
    assert properties["place"]["description"] == "Where, over two lines."
    assert properties["schema"] == {
        "default": "C",
        "description": "The unit.",
        "enum": ["C", "F"],
        "type": "string",
    }
    assert properties["days"]["description"] == "How far ahead."


def test_arguments_arrive_in_their_types():
    tool = function_tool(weather)
    spelt = Call("weather", {"place": '{"city": "Oslo"}', "days": "2", "note": "7"}, True)

    assert tool.arguments(spelt) == {"place": Place(city="Oslo"), "days": 2, "note": "7"}
    with pytest.raises(BadCall, match=r"place: Field required; days: .*1; hours: Extra"):
        tool.arguments(Call("weather", {"days": 0, "hours": 1}))


def untyped(city): ...
def starred(*cities: str): ...
def opaque(error: InputError): ...


@pytest.mark.parametrize("function", [untyped, starred, opaque, lambda: None])
def test_a_function_with_no_schema_is_refused(function):
    with pytest.raises(InputError, match="The tool"):
        function_tool(function)
