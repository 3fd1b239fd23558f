"""How a chat template writes an assistant's turn, learnt by rendering made-up conversations."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flash.data.prompts import Message, is_prefill, message_text
from flash.data.reasoning import CLOSE, FIELDS, OPEN, may_reason, split_reasoning

Render = Callable[[list[Message], list[Any] | None, bool], str]
"""Takes messages, tools, and whether to add the generation prompt."""
QUESTION: Message = {"role": "user", "content": "Qxfirst"}
ANSWER: Message = {"role": "assistant", "content": "Axfirst"}
_NEXT: Message = {"role": "user", "content": "Qxnext"}
_THOUGHT = "Txfirst"
_CALLS = [
    {"id": f"call0000{n}", "type": "function", "function": {"name": f"fx{n}", "arguments": {}}}
    for n in (1, 2)
]
_RESULT: Message = {"role": "tool", "name": "fx1", "tool_call_id": "call00001", "content": "Rx"}
_PREFILLED_TAGS = re.compile(rf"({OPEN}\s*)?({CLOSE}\s*)?\Z")


@dataclass(frozen=True)
class Thought:
    """How reasoning is written."""

    opening: str
    closing: str
    field: str | None = None
    """The key that the template reads it from, if it reads any."""


class Dialect:
    def __init__(self, render: Render, tokenizer: Any) -> None:
        self._render, self._tokenizer = render, tokenizer

    @cached_property
    def prompt(self) -> str:
        return self._try([QUESTION], is_prompt=True)

    @cached_property
    def opening(self) -> str:
        """From a question's text to the assistant's turn, short of what only a prompt holds."""
        prompted = _PREFILLED_TAGS.sub("", _after(self.prompt, QUESTION))
        return prompted[: shared_length(prompted, _after(self._try([QUESTION, ANSWER]), QUESTION))]

    def is_rendered(self, text: str) -> bool:
        """Whether a text starts with a prompt's marker, and goes on to open an assistant turn."""
        if not text.lstrip().startswith(self._first_markers):
            return False
        opening = "".join(self.opening.split())
        return bool(opening) and opening in "".join(text.split())

    @cached_property
    def _first_markers(self) -> tuple[str, ...]:
        return tuple(self.tokens.findall(self.prompt.partition(QUESTION["content"])[0]))

    def written(self, turn: Message, tools: list[Any] | None = None) -> str:
        """The turn as the last of a conversation, and whatever follows it there."""
        whole = self._render(self.fitted([QUESTION, turn]), tools, False)
        return _after(whole, QUESTION).removeprefix(self.opening)

    @cached_property
    def exchange(self) -> tuple[str, str] | None:
        """What follows a plain answer and the next question, if they only extend the prompt."""
        prompt = self._try([QUESTION, ANSWER, _NEXT], is_prompt=True)
        between, found, after = prompt.removeprefix(self.prompt).partition(_NEXT["content"])
        is_extended = found and between.startswith(ANSWER["content"])
        return (between.removeprefix(ANSWER["content"]), after) if is_extended else None

    @cached_property
    def thought(self) -> Thought | None:
        """None for a template that knows of no reasoning."""
        for turn, rest in ((ANSWER, ANSWER["content"]), (self._calling(1), self._one_call)):
            for field in FIELDS:
                opening, found, after = self._probe(turn | {field: _THOUGHT}).partition(_THOUGHT)
                if found and rest and rest in after:
                    return Thought(opening, after.partition(rest)[0], field)
        if f"{CLOSE}{ANSWER['content']}" in self._probe(ANSWER):
            return Thought(OPEN, CLOSE)
        source = str(self._tokenizer.chat_template)
        return Thought(f"{OPEN}\n", f"\n{CLOSE}\n\n") if OPEN in source or CLOSE in source else None

    def split(self, turn: Message) -> tuple[str, Message]:
        """The turn's reasoning, and the turn without it."""
        if not may_reason(turn):
            return "", turn
        is_tagged = message_text(turn).lstrip().startswith(OPEN)
        form = self.thought
        return split_reasoning(turn, form is not None and (is_tagged or CLOSE in form.closing))

    @cached_property
    def closes_turns(self) -> bool:
        """If not, a turn ends only where the next one begins."""
        return bool(self.tokens.search(self._tail))

    @cached_property
    def answer_ends(self) -> tuple[str, ...]:
        """The tokens that end an answer, the last turn's first. Empty if no token does."""
        following = self._try([QUESTION, ANSWER, _NEXT, ANSWER])
        earlier = following.partition(ANSWER["content"])[2].partition(_NEXT["content"])[0]
        if shared := self.tokens.findall(earlier[: shared_length(self._tail, earlier)]):
            return (shared[-1],)
        # What closes an earlier turn may also close the reasoning, in the middle of a turn.
        inner = self.thought.closing if self.thought else ""
        ends = [token for token in self.tokens.findall(earlier)[:1] if token not in inner]
        return (*self.tokens.findall(self._tail)[:1], *ends)

    @property
    def writes_calls(self) -> bool:
        return "fx1" in self._one_call

    @cached_property
    def call_end(self) -> str | None:
        """The token that ends a turn with calls, where it is not an answer's."""
        _, name, tail = self._one_call.rpartition("fx1")
        if not name or any(end in tail for end in self.answer_ends):
            return None
        if not self.closes_turns:
            turns = [QUESTION, self._calling(1)]
            reply = self._try([*turns, _RESULT]).removeprefix(self._try(turns))
            return next(iter(self.tokens.findall(reply)), None)
        between = self._two_calls.partition("fx1")[2].rpartition("fx2")[0]
        return next((end for end in self.tokens.findall(tail)[-1:] if end not in between), None)

    @cached_property
    def ends(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (*self.answer_ends, self.call_end))))

    @cached_property
    def tokens(self) -> re.Pattern[str]:
        """Finds the tokenizer's added tokens in text."""
        added = filter(str.strip, self._tokenizer.get_added_vocab())
        return any_of(sorted(added, key=len, reverse=True))

    def fitted(self, messages: list[Message]) -> list[Message]:
        """The messages, with reasoning and calls in the shape that this template reads."""
        if not any(m["role"] == "assistant" and (len(m) > 2 or may_reason(m)) for m in messages):
            return messages
        turns = self.one_call_a_turn(_with_prefills_joined(messages))
        return [self._fitted(turn) if turn["role"] == "assistant" else turn for turn in turns]

    def one_call_a_turn(self, messages: list[Message]) -> list[Message]:
        """Where the template writes only one call in a turn, each is followed by its result."""
        turns = list(messages)
        for number in reversed(range(len(turns))):
            turn, calls = turns[number], turns[number].get("tool_calls") or ()
            results = turns[number + 1 : number + 1 + len(calls)]
            if len(calls) < 2 or [m["role"] for m in results] != ["tool"] * len(calls):
                continue
            if not self.writes_calls or "fx2" in self._two_calls:
                break
            by_id = {result.get("tool_call_id"): result for result in results}
            if len(by_id) == len(calls) and by_id.keys() == {call.get("id") for call in calls}:
                results = [by_id[call.get("id")] for call in calls]
            later = {key: turn[key] for key in turn if key not in FIELDS} | {"content": ""}
            turns[number : number + 1 + len(calls)] = [
                message
                for n, (call, result) in enumerate(zip(calls, results, strict=True))
                for message in ((later if n else turn) | {"tool_calls": [call]}, result)
            ]
        return turns

    def _fitted(self, turn: Message) -> Message:
        if may_reason(turn) and self.thought and (field := self.thought.field):
            reasoning, turn = self.split(turn)
            turn = turn | {field: reasoning} if reasoning else turn
        return self._call_shape(turn) if turn.get("tool_calls") else turn

    @cached_property
    def _call_shape(self) -> Callable[[Message], Message]:
        """DeepSeek's templates take arguments as JSON text, and some only beside null content."""
        turn = ANSWER | {"content": "", "tool_calls": _CALLS[:1]}
        shapes = (dict, _with_text_arguments, _with_null_content)
        return next((shape for shape in shapes if "fx1" in self._probe(shape(turn))), dict)

    @cached_property
    def _one_call(self) -> str:
        return self._probe(self._calling(1))

    @cached_property
    def _two_calls(self) -> str:
        return self._probe(self._calling(2))

    @cached_property
    def _tail(self) -> str:
        """What follows the last answer. A few templates always add the generation prompt."""
        tail = _after(self._probe(ANSWER), ANSWER)
        is_prompted = self.prompt == self._try([QUESTION]) and tail == self.opening
        return found[0] if is_prompted and (found := self.tokens.search(tail)) else tail

    def _calling(self, calls: int) -> Message:
        return self._call_shape(ANSWER | {"content": "", "tool_calls": _CALLS[:calls]})

    def _probe(self, turn: Message) -> str:
        return _after(self._try([QUESTION, turn]), QUESTION).removeprefix(self.opening)

    def _try(self, messages: list[Message], is_prompt: bool = False) -> str:
        try:
            return self._render(messages, None, is_prompt)
        except Exception:  # A template is a program, and may refuse made-up turns in any way.
            return ""


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def shared_length(*sequences: Sequence[object]) -> int:
    """How far they agree from their start."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((n for n, items in columns if len(set(items)) > 1), min(map(len, sequences)))


def joined(prefill: Message, rest: Message) -> Message:
    """One turn, from its given beginning and what the model wrote after that."""
    turn = prefill | rest | {"content": message_text(prefill) + message_text(rest)}
    return {key: value for key, value in turn.items() if key != "prefix"}


def _with_prefills_joined(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for message in messages:
        if turns and is_prefill(turns[-1]) and message["role"] == "assistant":
            message = joined(turns.pop(), message)
        turns.append(message)
    return turns


def _after(text: str, message: Message) -> str:
    return text.partition(message["content"])[2]


def _with_text_arguments(turn: Message) -> Message:
    def spelt(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return turn | {"tool_calls": list(map(spelt, turn["tool_calls"]))}


def _with_null_content(turn: Message) -> Message:
    return _with_text_arguments(turn) | {"content": turn.get("content") or None}
