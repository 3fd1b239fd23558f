"""Splits a turn's text, with its special tokens spelt out, into answer, reasoning and calls."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

from flash.data.call_forms import FORMS, ToolCall, addressed_call, unmarked_calls
from flash.data.literals import Scanner

_MESSAGE_END = r"<\|(?:end|eom|eot|return)\|>|(?=<\|start\|>)"
# Patterns for what opens and closes reasoning. Within a line, <think> is only a word.
_REASONING = {
    r"(?:^|(?<=>))[ \t]*<think>": "</think>",
    r"\[THINK\]": r"\[/THINK\]",
    r"<\|channel>(?:thought)?": r"<channel\|>",
    r"<\|content_thinking\|>": r"<\|end_message\|>",
}
# gpt-oss and Muse write a turn as several messages, whose headers give a channel or a recipient.
_HEADER = (
    r"(?:<\|start\|>(?:assistant)?|(?=<\|channel\|>))"
    r"(?: ?to=[^\s<]*|<\|channel\|>\w*| ?<\|constrain\|>\w*| \w* ?(?=<\|(?:message|channel)\|>))*"
    r"(?:<\|message\|>)?"
)
_NOT_TOOLS = ("", "user", "commentary", "assistant")
CALL_OPENING = re.compile("|".join(form.opening for form in FORMS))
# GLM's templates write </think> alone for a turn without reasoning.
_ANSWER = r"<\|(?:content_text|message_model)\|>|\A\s*</think>"
_MARKER = re.compile(
    "|".join([_HEADER, *_REASONING, CALL_OPENING.pattern, _ANSWER]),
    re.MULTILINE,
)
_TAG = re.compile(rf"{_HEADER}|<\|channel>thought|<[^<>\s]+>|\[/?[A-Z_]+\]")
_UNFINISHED_TAG = r"<[^<>\s]{0,40}(?: \w{0,20})?\Z|\[/?[A-Z_]{0,20}\Z"
_UNFINISHED_HEADER = (
    r"(?:<\|(?:start|channel|constrain)\|>[^<]{0,200}){1,3}\Z"
    r"|<\|(?:channel|message_model\|)>[\w.-]*\Z"
)
# Granite, Phi, InternLM and Jamba put tokens of their own before a call in plain JSON.
_LEAD = rf"(?:(?!{_MARKER.pattern})(?:<\|\w+\|>|<tool_calls>)\s*)*"
_MAY_BE_A_CALL = re.compile(rf"\s*+{_LEAD}(?:\{{|\[\s*(?:\{{|[\w.-]*(?:\(|\Z))|\Z)")


@dataclass(frozen=True)
class Part:
    kind: Literal["answer", "reasoning", "unfinished reasoning", "calls", "header"]
    text: str
    end: int
    calls: list[ToolCall] = field(default_factory=list)


def left_open(prompt: str) -> str:
    """The prompt's last marker, if the turn starts within what that opens."""
    tags = [tag[0] for tag in _TAG.finditer(prompt)]
    last = tags[-1] if tags else ""
    if re.search(r"(?:<\|channel\|>final|to=user)<\|message\|>", last):
        return ""
    is_opening = any(re.fullmatch(opening, last) for opening in (*_REASONING, _HEADER))
    return last if is_opening or last == "<|message_model|>" else ""


def whole_tags(text: str) -> str:
    """Without an end that may be the first half of a tag."""
    return re.sub(_UNFINISHED_TAG, "", text)


def split_reply(text: str, names: Collection[str] = ()) -> Iterator[Part]:
    """`names` are the tools', without which no unmarked text is a call."""
    scanner, has_answered = Scanner(text), False
    while (start := scanner.position) < len(text):
        if names and not has_answered:
            scanner.accept(_LEAD)
            if calls := unmarked_calls(scanner, names):
                yield Part("calls", text[start : scanner.position], scanner.position, calls)
                continue
        marker = _MARKER.search(text, start)
        end = marker.start() if marker else len(text)
        if end > start:
            has_answered = has_answered or not text[start:end].isspace()
            yield Part("answer", text[start:end], end)
        if not marker:
            return
        scanner.position = marker.end()
        yield _marked_part(scanner, marker)


def settled_parts(text: str, has_tools: bool) -> Iterator[Part]:
    """Of a turn that is still growing, the parts that no later text can change."""
    text, has_answered = re.sub(_UNFINISHED_HEADER, "", whole_tags(text.rstrip("\ufffd"))), False
    for part in split_reply(text):
        if part.kind == "calls":
            return
        if part.kind == "answer" and not has_answered:
            if has_tools and _MAY_BE_A_CALL.match(part.text) and not part.text.isspace():
                return
            has_answered = not part.text.isspace()
        if part.kind == "unfinished reasoning":
            part = Part(part.kind, CALL_OPENING.split(part.text, maxsplit=1)[0], part.end)
        yield part


def _marked_part(scanner: Scanner, marker: re.Match[str]) -> Part:
    text, calls = scanner.text, []
    for opening, closing in _REASONING.items():
        if re.fullmatch(opening, marker[0]):
            return _reasoning(scanner, closing)
    if re.match(r"<\|(?:start|channel)\|>", marker[0]):
        recipient = found[1] if (found := re.search(r"to=([^\s<]+)", marker[0])) else ""
        if recipient == "self" or (not recipient and "<|channel|>analysis" in marker[0]):
            return _reasoning(scanner, _MESSAGE_END)
        # Muse names the tool again in the body, and a header that was cut off names none yet.
        is_whole = "<|message|>" in marker[0] or recipient.startswith("functions.")
        if is_whole and recipient not in _NOT_TOOLS and not scanner.sees("<atem:function_calls>"):
            calls = addressed_call(scanner, recipient.removeprefix("functions."))
    elif form := next(
        (f for f in FORMS if re.compile(f.opening).match(text, marker.start())), None
    ):
        calls = form.read(scanner)
    written = text[marker.start() : scanner.position]
    return Part("calls" if calls else "header", written, scanner.position, calls)


def _reasoning(scanner: Scanner, closing: str) -> Part:
    text, start = scanner.text, scanner.position
    if end := re.compile(closing).search(text, start):
        scanner.position = end.end()
        return Part("reasoning", text[start : end.start()], end.end())
    # A call that the model only thinks about is not made. One that ends the turn is, as in vLLM.
    scanner.position = len(text)
    if call := CALL_OPENING.search(text, start):
        rest = Scanner(text, call.start())
        while rest.sees(CALL_OPENING.pattern) and (
            marker := CALL_OPENING.search(text, rest.position)
        ):
            rest.position = marker.end()
            _marked_part(rest, marker)
        if rest.sees(r"(?:<[^<>\s]+>\s*)?\Z"):
            scanner.position = call.start()
    return Part("unfinished reasoning", text[start : scanner.position], scanner.position)
