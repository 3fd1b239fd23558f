"""The rows of `flash init`'s text tasks, each of which compares two numbers."""

import json
import random
from collections.abc import Iterator
from typing import Any

HELD_OUT_ROWS = 64
TRAIN_ROWS = 512
DEMONSTRATIONS = 256
ITEMS = ("lamp", "kettle", "chair", "clock", "radio", "mirror", "basket", "pillow", "drum", "rope")
Row = dict[str, Any]


def single_turn_data() -> dict[str, str]:
    return _splits(
        [{"prompt": f"Which is larger, {a} or {b}?", "answer": str(max(a, b))} for a, b in _pairs()]
    )


def multi_turn_data() -> dict[str, str]:
    return _splits(
        [{"prompt": f"The first number is {a}.", "first": a, "second": b} for a, b in _pairs()]
    )


def tools_data() -> dict[str, str]:
    from flash.cli.template.tools.environment import Shop
    from flash.environments.episodes.tools import function_tool

    chance, rows = random.Random(1), []
    for prices in _pairs():
        items = chance.sample(ITEMS, 2)
        prompt = "The {} or the {}: what does the dearer one cost?".format(*items)
        rows.append({"prompt": prompt, "items": items, "prices": prices})
    tool = function_tool(Shop.price, is_method=True).schema
    shown = [_demonstration(row, tool, chance) for row in rows[-DEMONSTRATIONS:]]
    return _splits(rows) | {"demonstrations.jsonl": _lines(shown)}


def _demonstration(row: Row, tool: Row, chance: random.Random) -> Row:
    from flash.environments.episodes.renderer import describe_tools

    messages = describe_tools([{"role": "user", "content": row["prompt"]}], [tool])
    for item, price in zip(row["items"], row["prices"], strict=True):
        call = json.dumps({"name": "price", "arguments": {"item": item}})
        messages.append({"role": "assistant", "content": f"<tool_call>{call}</tool_call>"})
        messages.append({"role": "tool", "content": str(price)})
    return {
        "messages": [*messages, {"role": "assistant", "content": str(chance.choice(row["prices"]))}]
    }


def _pairs() -> Iterator[list[int]]:
    pairs = [(a, b) for a in range(10, 100) for b in range(10, 100) if a < b]
    chance = random.Random(0)
    for pair in chance.sample(pairs, HELD_OUT_ROWS + TRAIN_ROWS):
        yield chance.sample(pair, 2)


def _splits(rows: list[Row]) -> dict[str, str]:
    return {"train.jsonl": _lines(rows[HELD_OUT_ROWS:]), "test.jsonl": _lines(rows[:HELD_OUT_ROWS])}


def _lines(rows: list[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
