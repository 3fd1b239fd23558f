"""Lays a conversation out so that each trained turn follows the prompt that it gets in use.

A turn is trained as the model must sample it, through a token at which generation stops. Turns
share one text for as long as the template's later prompts keep them that way.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from flash.data import omissions
from flash.data.chat import Chat
from flash.data.dialect import ANSWER, QUESTION, any_of, joined
from flash.data.omissions import holds
from flash.data.prompts import Message, is_prefill, is_trained, message_text
from flash.data.reasoning import may_reason
from flash.data.sampled import closes_reasoning, continuation, without_empty_thought

Span = tuple[int, int]
"""A half-open range, of characters or of tokens."""
Tools = list[Any] | None


class MaskError(Exception):
    """Why a conversation's turns cannot be trained as the model would sample them."""


@dataclass
class Layout:
    """One text to train on."""

    text: str
    messages: list[Message]
    """Those that it was made from."""
    spans: list[Span] = field(default_factory=list)
    is_rewritten: bool = False
    """Whether it is other than the template's rendering of the whole conversation."""
    seams: set[int] = field(default_factory=set)
    """Where a prompt's last token must end. A turn's own leading whitespace may join that token."""


class TurnFinder:
    def __init__(self, chat: Chat, is_too_long: Callable[[str], bool] = lambda _: False) -> None:
        """Turns whose prompt `is_too_long` cannot be trained, so they need not all be rendered."""
        written = chat.render([QUESTION, ANSWER])
        if any(written.count(turn["content"]) != 1 for turn in (QUESTION, ANSWER)):
            raise ValueError("it does not write each turn once")
        self._chat, self._dialect, self._is_too_long = chat, chat.dialect, is_too_long
        self._ends = self._dialect.ends
        self._any_end = any_of(self._ends)
        self._any_stop = any_of(filter(None, (*self._ends, chat.tokenizer.eos_token)))

    def render(self, messages: list[Message], tools: Tools) -> tuple[str, list[Span]]:
        """The text that holds the last trained turn, and the characters that are trained in it."""
        last = self.lay_out(messages, tools, [])[-1]
        return last.text, last.spans

    def lay_out(self, messages: list[Message], tools: Tools, notices: list[str]) -> list[Layout]:
        """At least one text, in the order of their turns. Adds to `notices` what is left out."""
        given, messages = messages, self._dialect.one_call_a_turn(messages)
        notices += [omissions.CALLS_APART] * (len(messages) > len(given))
        is_rendered = self._chat.rendered_prompt(messages[:-1]) is not None
        layouts = [Layout("" if is_rendered else self._chat.render(messages, tools), messages)]
        prompts = list(self._prompts(messages, tools, layouts[0].text, notices))
        for number, prompt in reversed(prompts):
            so_far, layout = messages[: number + 1], layouts[-1]
            end = self._plain_end(layout.text, prompt, so_far[-1])
            if end is None:
                whole = layout.text if so_far == messages else None
                body, closing = self._sampled(prompt, so_far, tools, whole, notices)
                end = self._end_in(layout.text, prompt, body)
                if end is None:
                    layouts.append(layout := Layout(prompt + body + closing, so_far, [], True))
                    end = len(layout.text)
            layout.spans.insert(0, (len(prompt), end))
            own, is_begun = message_text(so_far[-1]), number and is_prefill(messages[number - 1])
            if is_begun or not (own[:1].isspace() and layout.text.startswith(own, len(prompt))):
                layout.seams.add(len(prompt))
            if self._any_stop.search(layout.text, len(prompt), end - 1):
                notices.append(omissions.END_INSIDE)
        trained = [layout for layout in reversed(layouts) if layout.spans]
        notices += [omissions.SEVERAL_SEQUENCES] * (len(trained) > 1)
        return trained or layouts

    def _prompts(
        self, messages: list[Message], tools: Tools, whole: str, notices: list[str]
    ) -> Iterator[tuple[int, str]]:
        """Each trained turn's number and prompt. Past the token limit, only the last one's."""
        numbers = [number for number, message in enumerate(messages) if is_trained(message)]
        last, prompt, measured = -1, "", 0
        for number in numbers:
            is_last = number == numbers[-1]
            known = None if is_last else self._extended(prompt, messages[last:number], whole)
            prompt = known or self._prompt(messages[:number], tools)
            notices += omissions.missing_from(prompt, messages[last + 1 : number], self._dialect)
            yield (last := number), prompt
            # Measuring takes time, so it waits until the prompt has doubled.
            if not is_last and len(prompt) > 2 * measured:
                measured = len(prompt)
                if self._is_too_long(prompt):
                    yield numbers[-1], self._prompt(messages[: numbers[-1]], tools)
                    return

    def _extended(self, prompt: str, added: list[Message], whole: str) -> str | None:
        """The next prompt of a plain chat, without rendering all the earlier turns once more."""
        if [m["role"] for m in added] != ["assistant", "user"] or not self._dialect.exchange:
            return None
        if may_reason(added[0]):
            return None
        (answer, question), (between, after) = map(message_text, added), self._dialect.exchange
        longer = f"{prompt}{answer}{between}{question}{after}"
        return longer if whole.startswith(longer) else None

    def _prompt(self, messages: list[Message], tools: Tools) -> str:
        if messages:
            return self._chat.render_prompt(messages, tools)
        # A conversation may open with a greeting, and no template renders an empty one.
        before, found, _ = self._chat.render([ANSWER], tools).partition(ANSWER["content"])
        if not found:
            raise MaskError("the model's chat template leaves out a first turn by the assistant")
        return before.removesuffix(self._dialect.written(ANSWER).partition(found)[0])

    def _plain_end(self, text: str, prompt: str, turn: Message) -> int | None:
        """Most turns are their text and an end token, which takes no rendering to see."""
        if turn.get("tool_calls") or self._dialect.split(turn)[0]:
            return None
        return self._end_after(text, prompt, message_text(turn))

    def _end_in(self, text: str, prompt: str, body: str) -> int | None:
        end, form = self._end_after(text, prompt, body), self._dialect.thought
        if end is None and form:
            return self._end_after(text, prompt, without_empty_thought(form, body))
        return end

    def _end_after(self, text: str, prompt: str, body: str) -> int | None:
        if not (text.startswith(prompt) and text.startswith(body, len(prompt))):
            return None
        found = self._any_end.match(text, len(prompt) + len(body))
        return found.end() if found else None

    def _sampled(
        self,
        prompt: str,
        messages: list[Message],
        tools: Tools,
        whole: str | None,
        notices: list[str],
    ) -> tuple[str, str]:
        """What the model writes for the last of the messages, and the token that ends it."""
        turn = messages[-1]
        reasoning, bare = self._dialect.split(turn)
        if self._chat.rendered_prompt(messages[:-1]) is not None and not bare.get("tool_calls"):
            return self._as_given(prompt, turn, notices)
        whole = whole or self._chat.render(messages, tools)
        text = whole[len(prompt) :]
        form = self._dialect.thought if reasoning else None
        is_closed = form is not None and closes_reasoning(form, prompt)
        if is_closed or not (whole.startswith(prompt) and holds(text, reasoning)):
            text = self._rewritten(prompt, messages, tools)
        body, closing = self._closed(text, turn)
        if name := omissions.missing_call(body, turn):
            calls = len(turn["tool_calls"])
            which = f"one of a turn's {calls} calls, that" if calls > 1 else "the call"
            raise MaskError(f"the model's chat template leaves out {which} to '{name}'")
        if closing is None:
            raise MaskError(f"the model's chat template writes no end for turn {len(messages)}")
        if not holds(body, reasoning):
            notices.append(
                omissions.NO_ROOM_TO_REASON if is_closed else omissions.NO_PLACE_FOR_REASONING
            )
        if not holds(body, message_text(bare)):
            if not turn.get("tool_calls"):
                raise MaskError(
                    f"the model's chat template leaves text out of turn {len(messages)}"
                )
            notices.append(omissions.left_out("the text beside a tool call"))
        return body, closing

    def _rewritten(self, prompt: str, messages: list[Message], tools: Tools) -> str:
        if len(messages) < 2 or not is_prefill(messages[-2]):
            return continuation(self._dialect, prompt, messages[-1], tools)
        start = self._chat.render_prompt(messages[:-2], tools)
        whole = start + continuation(self._dialect, start, joined(*messages[-2:]), tools)
        if not whole.startswith(prompt):
            raise MaskError("the model's chat template changes the given beginning of its answer")
        return whole[len(prompt) :]

    def _as_given(self, prompt: str, turn: Message, notices: list[str]) -> tuple[str, str]:
        """The answer to a prompt that was rendered beforehand, which may bring its own end."""
        text = message_text(turn)
        if not holds(text, self._dialect.split(turn)[0]):
            notices.append(omissions.NO_PLACE_FOR_REASONING)
        for end in filter(None, (*self._ends, self._chat.tokenizer.eos_token)):
            if text.rstrip().endswith(end):
                return text.rstrip().removesuffix(end), end
        return text, self._own_end(turn)

    def _closed(self, text: str, turn: Message) -> tuple[str, str | None]:
        if not self._dialect.closes_turns:
            return text, self._own_end(turn)
        # The last, since a turn's text may imitate one.
        found = list(self._any_end.finditer(text))
        return (text[: found[-1].start()], found[-1][0]) if found else (text, None)

    def _own_end(self, turn: Message) -> str:
        call_end = self._dialect.call_end if turn.get("tool_calls") else None
        ends = (call_end, *self._ends, self._chat.tokenizer.eos_token)
        if (end := next(filter(None, ends), None)) is None:
            raise MaskError("neither the model's chat template nor its tokenizer has an end token")
        return str(end)


def closing_tokens(chat: Chat) -> list[int]:
    """The tokens with which the template ends an assistant turn, and which SFT so teaches."""
    added = chat.tokenizer.get_added_vocab()
    return [added[end] for end in chat.dialect.ends] if chat.has_template else []
