"""A row's own settings for the chat template, and whether its last turn is to be continued."""

from typing import Any

from flash.data.cells import is_empty, unpacked
from flash.data.prompts import Message
from flash.data.turns import BrokenValue

COLUMN = "chat_template_kwargs"
_CONTINUE = "continue_final_message"
# These are arguments of apply_chat_template, which no template gets to see.
_RESERVED = frozenset(
    "chat_template conversation messages tools tokenize add_generation_prompt padding truncation "
    "max_length tokenizer_kwargs return_tensors return_dict return_assistant_tokens_mask".split()
)
PREFILLED = (
    "In {rows} (first: {first}), the prompt ends in an assistant turn, which the model will "
    "continue. If that turn is a reference answer, set data.columns.messages=prompt."
)


def read_template_kwargs(value: Any) -> dict[str, Any] | None:
    given = unpacked(value)
    if is_empty(given):
        return None
    if not isinstance(given, dict):
        raise BrokenValue('should be an object, such as {"enable_thinking": false}')
    # Parquet gives each row the keys of every row, as nulls.
    own = {str(key): one for key, one in given.items() if one is not None and key != _CONTINUE}
    if reserved := sorted(own.keys() & _RESERVED):
        raise BrokenValue(f"sets '{reserved[0]}', which is not a setting of the chat template")
    return own or None


def prefill_flag(values: dict[str, Any], last: Message) -> bool | None:
    """What the row says of continuing its last turn, in any API's spelling."""
    own = unpacked(values.get(COLUMN))
    flags = [last.get("prefix"), last.get("partial"), values.get(_CONTINUE)]
    flags += [own.get(_CONTINUE)] if isinstance(own, dict) else []
    return next((flag for flag in flags if isinstance(flag, bool)), None)


def as_prefilled(messages: list[Message]) -> list[Message]:
    return [*messages[:-1], messages[-1] | {"prefix": True}]
