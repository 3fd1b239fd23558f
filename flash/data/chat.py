"""Renders conversations to tokens, and sampled tokens back to text."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from flash.data.dialect import Dialect
from flash.data.processor import Processor
from flash.data.prompts import Message, as_parts, is_prefill, message_text, shows_images
from flash.data.sampled import begun
from flash.data.tekken import TekkenReference

_REPEATED = re.compile(r"(<[^<>\s]+>)\1{2,}")
_MOST_VARIANTS = 64


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        template_kwargs: dict[str, Any] | None = None,
        processor: Processor | None = None,
        reference: TekkenReference | None = None,
    ) -> None:
        """`processor` is a vision-language model's, and `reference` checks a generated template."""
        self.tokenizer, self.processor, self.reference = tokenizer, processor, reference
        self._template_kwargs = template_kwargs or {}
        self._variants: dict[str, Chat] = {}

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(self._apply, self.tokenizer)

    def with_kwargs(self, own: dict[str, Any] | None) -> "Chat":
        """The chat of a row that has template settings of its own, which outrank the config's."""
        if not own:
            return self
        key = json.dumps(own, default=str)
        if key not in self._variants:
            if len(self._variants) == _MOST_VARIANTS:
                self._variants.clear()
            reference = self.reference
            if reference and "reasoning_effort" in own:
                reference = TekkenReference(reference.file, own["reasoning_effort"])
            options = self._template_kwargs | own
            self._variants[key] = Chat(self.tokenizer, options, self.processor, reference)
        return self._variants[key]

    def render_prompt(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """All that the model is given. A model without a template gets the turns' text alone."""
        if not self.has_template:
            end = self.tokenizer.eos_token or ""
            return "".join(
                text + end * bool(answer and not is_prefill(answer))
                for text, answer in plain_pieces(messages)
            )
        if is_prefill(messages[-1]):
            prompt = self.render_prompt(messages[:-1], tools)
            return prompt + begun(self.dialect, prompt, messages[-1], tools)
        return self.rendered_prompt(messages) or self.render(messages, tools, True)

    def rendered_prompt(self, messages: list[Message]) -> str | None:
        """The text of a lone user turn that has been through this template already."""
        roles = [message["role"] for message in messages[:3]]
        if self.reference or roles not in (["user"], ["system", "user"]):
            return None
        text = messages[-1]["content"]
        if not isinstance(text, str) or not self.dialect.is_rendered(text):
            return None
        first = self.tokenizer.bos_token or ""
        is_missing = self.dialect.prompt.startswith(first) and not text.startswith(first)
        return first * is_missing + text

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        add_generation_prompt: bool = False,
    ) -> str:
        """The conversation, as the model's template writes it: one placeholder for each image."""
        return self._apply(self.dialect.fitted(messages), tools, add_generation_prompt)

    def _apply(
        self, messages: list[Message], tools: list[Any] | None, add_generation_prompt: bool
    ) -> str:
        options: dict[str, Any] = {
            "tools": tools,
            "tokenize": False,
            "add_generation_prompt": add_generation_prompt,
        }
        if self.processor and ((has_images := shows_images(messages)) or self._needs_parts):
            messages = [m | {"content": as_parts(m.get("content") or "")} for m in messages]
            options["chat_template"] = self.processor.chat_template if has_images else None
        return str(self.tokenizer.apply_chat_template(messages, **self._template_kwargs | options))

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision templates read only lists of parts, and leave plain text out in silence."""
        turns = [{"role": "user", "content": "Qxplain"}]
        try:
            return "Qxplain" not in self.tokenizer.apply_chat_template(turns, tokenize=False)
        except Exception:  # A template is a program, and can raise anything.
            return True

    def encode(self, texts: list[str]) -> list[list[int]]:
        # A template writes its own special tokens.
        encoded = self.tokenizer(
            texts,
            add_special_tokens=not self.has_template,
            return_attention_mask=False,
            verbose=False,
        )
        return list(encoded["input_ids"])

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def spell(self, tokens: Sequence[int]) -> str:
        """For people: special tokens stay, and an image's run of placeholders is counted."""
        text = str(self.tokenizer.decode(tokens))
        if self.processor is None:
            return text
        return _REPEATED.sub(lambda run: f"[{run[1]} x {len(run[0]) // len(run[1])}]", text)

    def ends_at_stop(self, tokens: list[int], stops: list[str]) -> bool:
        # A token holds at least a byte, so a stop string spans no more tokens than it has bytes.
        return any(stop in self.decode(tokens[-len(stop.encode()) - 1 :]) for stop in stops)

    def cut_at_stop(self, tokens: Sequence[int], stop: Sequence[str]) -> tuple[int, str, bool]:
        """The tokens and text up to the end of the first stop string, and whether there was one."""
        text = self.decode(tokens)
        ends = [text.index(string) + len(string) for string in stop if string in text]
        if not ends:
            return len(tokens), text, False
        text = text[: min(ends)]
        length = bisect_left(
            range(len(tokens)), True, key=lambda n: self.decode(tokens[:n]).startswith(text)
        )
        return length, text, True


def plain_pieces(messages: list[Message]) -> list[tuple[str, Message | None]]:
    """The text for a model without a template, cut around each answer, which comes with its turn.

    An answer follows its prompt directly, as a sampled one does. Other turns follow a blank line.
    """
    pieces: list[tuple[str, Message | None]] = []
    for message in messages:
        text = message_text(message)
        if message["role"] == "assistant":
            pieces.append((text, message))
        elif pieces and pieces[-1][1] is None:
            pieces[-1] = (f"{pieces[-1][0]}\n\n{text}", None)
        else:
            pieces.append((f"\n\n{text}" if pieces else text, None))
    return pieces
