"""Finds the prompt in a row, as chat messages."""

from typing import Any

from flash.config.data import DataConfig
from flash.data.rows import Row
from flash.errors import InputError, suggest

Message = dict[str, Any]
PROMPT_COLUMNS = ("prompt", "messages", "question", "input")


def find_prompt_column(row: Row, named: str | None) -> str:
    columns = f"Its columns are: {', '.join(row.values) or 'none'}."
    if named is not None and named not in row.values:
        raise InputError(
            f"{row.place}: has no column '{named}'. {suggest(named, row.values, columns)}"
        )
    found = named or next((name for name in PROMPT_COLUMNS if name in row.values), None)
    if found is None:
        raise InputError(
            f"{row.place}: has no {', '.join(PROMPT_COLUMNS)} column. {columns} "
            "Name the prompt's with data.prompt_column."
        )
    return found


def prompt_messages(row: Row, column: str, config: DataConfig) -> list[Message]:
    value = row.values.get(column)
    if isinstance(value, str) and value.strip():
        messages: list[Message] = [{"role": "user", "content": value}]
    elif isinstance(value, list) and value and all(_is_message(item) for item in value):
        messages = list(value)
    else:
        found = "is missing or empty" if not str(value or "").strip() else "is something else"
        raise InputError(
            f"{row.place}: '{column}' should be text, or a list of messages with a role and "
            f"content, but {found}. Mend or remove the row."
        )
    # A closing assistant turn is the reference answer. The model must not see it.
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if all(message["role"] == "system" for message in messages):
        raise InputError(f"{row.place}: '{column}' has no user turn. Mend or remove the row.")
    if config.system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": config.system_prompt})
    return messages


def message_text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content if isinstance(part, dict))
    return str(content)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), str | list) or "tool_calls" in value
