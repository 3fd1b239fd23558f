"""`flash init --template images`: counting the shapes of one colour in generated pictures."""

import json
import random
from io import BytesIO

HELD_OUT_ROWS = 16
TRAIN_ROWS = 128
COLOURS = {"red": (220, 30, 30), "green": (30, 160, 50), "blue": (30, 70, 220)}
MOST_COUNTED, MOST_OTHERS = 4, 3
CELLS, CELL_PIXELS = 3, 96


def counting_task(
    train_rows: int = TRAIN_ROWS, held_out_rows: int = HELD_OUT_ROWS
) -> dict[str, str | bytes]:
    """Every count is as common as the others, so the question alone gives nothing away."""
    contents: dict[str, str | bytes] = {}
    for split, size in (("train", train_rows), ("test", held_out_rows)):
        chance, lines = random.Random(split), []
        for number in range(size):
            name, answer = f"images/{split}-{number}.png", 1 + number % MOST_COUNTED
            asked, *others = chance.sample(list(COLOURS), len(COLOURS))
            colours = [asked] * answer + chance.choices(others, k=chance.randint(1, MOST_OTHERS))
            contents[name] = _draw(colours, chance)
            prompt = f"How many {asked} shapes are there? Answer with a number."
            lines.append(json.dumps({"image": name, "prompt": prompt, "answer": str(answer)}))
        contents[f"{split}.jsonl"] = "\n".join(lines) + "\n"
    return contents


def _draw(colours: list[str], chance: random.Random) -> bytes:
    """A PNG with one shape of each colour, each in its own cell of a grid."""
    from PIL import Image, ImageDraw

    # With a palette, the file is half the size and several times as quick to write.
    picture = Image.new("P", (CELLS * CELL_PIXELS,) * 2, "white")
    pen = ImageDraw.Draw(picture)
    for colour, cell in zip(colours, chance.sample(range(CELLS**2), len(colours)), strict=True):
        radius = chance.randint(CELL_PIXELS // 4, CELL_PIXELS * 3 // 8)
        x, y = (
            index * CELL_PIXELS + chance.randint(radius + 2, CELL_PIXELS - radius - 2)
            for index in divmod(cell, CELLS)
        )
        if sides := chance.choice((0, 3, 4)):
            pen.regular_polygon((x, y, radius), sides, fill=COLOURS[colour])
        else:
            pen.circle((x, y), radius, fill=COLOURS[colour])
    file = BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
