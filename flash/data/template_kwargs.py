"""A row's own settings for the chat template, and whether its last turn is to be continued."""

from typing import Any

from flash.data.cells import BrokenValue, is_empty, unpacked
from flash.data.prompts import Message, message_text

COLUMN = "chat_template_kwargs"
_CONTINUE = "continue_final_message"
# These are arguments of apply_chat_template, which no template gets to see.
_RESERVED = {
    *("chat_template", "conversation", "messages", "tools", "add_generation_prompt", "tokenize"),
    *("padding", "truncation", "max_length", "tokenizer_kwargs", "return_tensors", "return_dict"),
    "return_assistant_tokens_mask",
}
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


def prefill_of(
    values: dict[str, Any], messages: list[Message], is_prompt: bool, notes: set[str]
) -> Message | None:
    """The last turn, if it is the beginning of an answer. It is in a column called `prompt`, as
    for TRL, and wherever the row says so in any API's spelling."""
    last, own = messages[-1], unpacked(values.get(COLUMN))
    if last["role"] != "assistant" or last.get("tool_calls") or not message_text(last):
        return None
    flags = [last.get("prefix"), last.get("partial"), values.get(_CONTINUE)]
    flags += [own.get(_CONTINUE)] if isinstance(own, dict) else []
    flag = next((flag for flag in flags if isinstance(flag, bool)), None)
    if flag is None and is_prompt:
        notes.add(PREFILLED)
    return last | {"prefix": True} if flag or (flag is None and is_prompt) else None
