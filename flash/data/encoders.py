"""Tokenises conversations: as prompts to sample from, or whole, with SFT's trained positions."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, TypeVar

from flash.data.chat import Chat, plain_pieces
from flash.data.conversations import Conversation
from flash.data.images import Image
from flash.data.masks import MaskError, Span, TurnFinder, shared_length
from flash.data.prompts import is_trained, message_text, shows_images
from flash.errors import InputError, first_line

_T = TypeVar("_T")
# Tokenising takes over 100 bytes a character, so text far past the token limit is left unread.
CHARACTERS_PER_TOKEN = 256
FEWEST_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    trained: list[Span] = field(default_factory=list)
    is_clipped: bool = False
    """Whether the text was too long to tokenise to its end."""
    images: tuple[Image, ...] = ()


class Encoder:
    def __init__(self, chat: Chat, max_tokens: int) -> None:
        self._chat, self._tokenizer = chat, chat.tokenizer
        self._room = max(FEWEST_CHARACTERS, max_tokens * CHARACTERS_PER_TOKEN)
        self._has_tried_tools = False
        self.warnings: dict[str, None] = {}
        """An ordered set."""

    def prompts(self, batch: list[Conversation]) -> list[Encoded]:
        self._note_template(batch)
        texts = [_valid(c, _rendered(c, self._chat.render_prompt)) for c in batch]
        encoded = self._chat.encode([text[: self._room] for text in texts])
        results = [
            Encoded(tokens, [], len(text) > self._room)
            for text, tokens in zip(texts, encoded, strict=True)
        ]
        return self._checked(batch, results)

    def whole(self, batch: list[Conversation]) -> list[Encoded]:
        """The batch is of one format."""
        if batch[0].format.is_plain_text:
            return self._plain_texts(batch)
        self._note_template(batch)
        if self._chat.reference:
            return self._with_answers(batch)
        return self._templated(batch) if self._chat.has_template else self._untemplated(batch)

    def _with_answers(self, batch: list[Conversation]) -> list[Encoded]:
        """mistral-common refuses an empty answer, whose row should only be dropped."""
        answered = [any(map(is_trained, conversation.messages)) for conversation in batch]
        kept = list(compress(batch, answered))
        encoded = iter(self._checked(kept, self._templated(kept)) if kept else ())
        return [next(encoded) if has_answer else Encoded([]) for has_answer in answered]

    def _templated(self, batch: list[Conversation]) -> list[Encoded]:
        finder = self._finder
        rendered = [_rendered(conversation, finder.render) for conversation in batch]
        texts = [_valid(c, text) for c, (text, _) in zip(batch, rendered, strict=True)]
        encodings = self._tokenize(texts)
        results = []
        for number, (text, spans) in enumerate(rendered):
            tokens = encodings["input_ids"][number]
            if encodings.encodings:
                offsets = encodings.encodings[number].offsets
                trained = [_overlapping(offsets, span) for span in spans]
            else:
                trained = [self._by_prefixes(text, tokens, span) for span in spans]
            if trained and not finder.markers.closings and not text[spans[-1][1] :].strip():
                tokens = tokens + self._end()
                trained[-1] = (trained[-1][0], len(tokens))
            results.append(Encoded(tokens, trained, len(text) > self._room))
        return results

    def _checked(self, batch: list[Conversation], results: list[Encoded]) -> list[Encoded]:
        if (reference := self._chat.reference) is None:
            return results
        for conversation, encoded in zip(batch, results, strict=True):
            messages, tools = conversation.messages, conversation.tools
            if encoded.is_clipped or shows_images(messages):
                continue
            if cause := reference.difference(messages, tools, encoded.tokens):
                raise InputError(
                    f"{conversation.row.place}: cannot be put in the model's chat format, because "
                    f"{cause}. Mend or remove the row."
                )
        return results

    def _untemplated(self, batch: list[Conversation]) -> list[Encoded]:
        """Answers are tokenised apart, so that a prompt has the tokens it has when sampling."""
        pieces = [plain_pieces(conversation.messages) for conversation in batch]
        texts = [_valid(c, text) for c, own in zip(batch, pieces, strict=True) for text, _ in own]
        encoded = iter(self._tokenize(texts)["input_ids"])
        start, end = self._start(), self._end()
        results = []
        for conversation, own in zip(batch, pieces, strict=True):
            tokens, trained = list(start), []
            for _, answer in own:
                before = len(tokens)
                tokens += next(encoded) + (end if answer else [])
                if answer and answer.get("tool_calls"):
                    raise _unmaskable(conversation, "the model has no template for its tool calls")
                if answer and is_trained(answer):
                    trained.append((before, len(tokens)))
            results.append(Encoded(tokens, trained, any(len(t) > self._room for t, _ in own)))
        return results

    def _plain_texts(self, batch: list[Conversation]) -> list[Encoded]:
        texts = [_valid(c, "\n\n".join(map(message_text, c.messages))) for c in batch]
        encoded = self._tokenize(texts)["input_ids"]
        start, end = self._start(), self._end()
        results = []
        for text, inner in zip(texts, encoded, strict=True):
            # Text that was rendered beforehand brings its own special tokens.
            tokens = start * (inner[: len(start)] != start) + inner + end * (inner[-1:] != end)
            results.append(Encoded(tokens, [(0, len(tokens))], len(text) > self._room))
        return results

    def _tokenize(self, texts: list[str]) -> Any:
        texts = [text[: self._room] for text in texts]
        return self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )

    def _start(self) -> list[int]:
        """The special tokens that the tokenizer puts before any text."""
        marked: list[int] = self._tokenizer("a")["input_ids"]
        return marked[: marked.index(self._tokenize(["a"])["input_ids"][0][0])]

    def _end(self) -> list[int]:
        if self._tokenizer.eos_token_id is None:
            raise InputError(
                "The model's tokenizer has no end token, so the model could not learn to stop. "
                "Set eos_token in its tokenizer_config.json."
            )
        return [self._tokenizer.eos_token_id]

    def _by_prefixes(self, text: str, tokens: list[int], span: Span) -> Span:
        """For tokenizers written in Python, which give no offsets."""
        before, through = self._tokenize([text[: span[0]], text[: span[1]]])["input_ids"]
        return shared_length(before, tokens), min(len(through), len(tokens))

    @cached_property
    def _finder(self) -> TurnFinder:
        try:
            finder = TurnFinder(self._chat)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(
                f"The model's chat template failed on a plain conversation: {first_line(error)}\n"
                "  Check the template, and data.chat_template_kwargs."
            ) from None
        if not finder.markers.closings:
            self._warn("The chat template ends no turn, so the end token is added after the last.")
        return finder

    def _note_template(self, batch: list[Conversation]) -> None:
        if not self._chat.has_template:
            self._warn("The model has no chat template, so prompts are plain text.")
        with_tools = next((conversation for conversation in batch if conversation.tools), None)
        if with_tools and not self._has_tried_tools:
            self._has_tried_tools = True
            render = self._chat.render_prompt
            if _rendered(with_tools, render) == _rendered(with_tools, lambda m, _: render(m)):
                self._warn(
                    f"{with_tools.row.place}: has tools, but the model has no chat template that "
                    "shows them, so it will not see them. Choose a model that supports tools."
                )

    def _warn(self, warning: str) -> None:
        self.warnings[warning] = None


def _overlapping(offsets: list[Span], span: Span) -> Span:
    """A token that straddles the edge of a turn counts as the turn's."""
    first = bisect_right(offsets, span[0], key=lambda offset: offset[1])
    return first, bisect_left(offsets, span[1], key=lambda offset: offset[0])


def _rendered(conversation: Conversation, render: Callable[[Any, Any], _T]) -> _T:
    try:
        return render(conversation.messages, conversation.tools)
    except MaskError as error:
        raise _unmaskable(conversation, str(error)) from None
    except Exception as error:  # A template is a program, and can raise anything.
        raise InputError(
            f"{conversation.row.place}: the model's chat template refused this conversation: "
            f"{first_line(error)}\n  Check its roles, and data.system_prompt."
        ) from None


def _unmaskable(conversation: Conversation, cause: str) -> InputError:
    return InputError(
        f"{conversation.row.place}: cannot be trained on, because {cause}. "
        "Remove the row, or choose a model whose template supports it."
    )


def _valid(conversation: Conversation, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{conversation.row.place}: holds half of a Unicode character. Mend or remove the row."
        ) from None
    return text
