"""`flash init`: a small task that a laptop can learn in minutes."""

import json
import random
from importlib.resources import files
from pathlib import Path

from flash.cli.output import say, short_path
from flash.errors import InputError

TEMPLATES = ("flash.yaml", "environment.py")
HELD_OUT_ROWS = 64
TRAIN_ROWS = 512


def init_project(folder: Path) -> None:
    rows = [json.dumps(row) + "\n" for row in _questions()]
    template = files("flash.cli") / "template"
    contents = {name: (template / name).read_text() for name in TEMPLATES} | {
        "train.jsonl": "".join(rows[HELD_OUT_ROWS:]),
        "test.jsonl": "".join(rows[:HELD_OUT_ROWS]),
    }
    try:
        if taken := [name for name in contents if (folder / name).exists()]:
            raise InputError(
                f"{folder.absolute()} already has {', '.join(taken)}, and nothing was written. "
                "Name a new folder: flash init DIR."
            )
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in contents.items():
            (folder / name).write_text(text)
    except OSError as error:
        raise InputError(f"{folder}: cannot be written ({error.strerror}).") from None
    config = "" if folder == Path() else f" {short_path(folder / 'flash.yaml')}"
    say(f"Wrote {', '.join(contents)}. Next:")
    say(f"  flash check grpo{config}\n  flash train grpo{config}")


def _questions() -> list[dict[str, str]]:
    pairs = [(a, b) for a in range(10, 100) for b in range(10, 100) if a < b]
    chance, rows = random.Random(0), []
    for small, large in chance.sample(pairs, HELD_OUT_ROWS + TRAIN_ROWS):
        first, second = chance.sample((small, large), 2)
        rows.append({"prompt": f"Which is larger, {first} or {second}?", "answer": str(large)})
    return rows
