"""Earlier releases' view of a chat template's markers, in terms of `Chat.dialect`."""

from dataclasses import dataclass

from flash.data.chat import Chat
from flash.data.dialect import QUESTION, shared_length


@dataclass(frozen=True)
class Markers:
    opening: str
    prefill: str
    closings: tuple[str, ...]


def learn_markers(chat: Chat) -> Markers:
    lead, question = chat.dialect.opening, QUESTION["content"]
    own = lead[shared_length(chat.render([QUESTION]).partition(question)[2], lead) :]
    prefill = chat.dialect.prompt.partition(question)[2].removeprefix(lead)
    return Markers(own if own.strip() else lead, prefill, chat.dialect.ends)
