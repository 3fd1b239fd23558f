"""Writes the counting task into data/, beside this file. Every run writes the same rows."""

from pathlib import Path

from flash.cli.image_template import counting_task

TRAIN_ROWS = 2048
HELD_OUT_ROWS = 256

if __name__ == "__main__":
    folder = Path(__file__).parent / "data"
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for name, content in counting_task(TRAIN_ROWS, HELD_OUT_ROWS).items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    print(f"Wrote {TRAIN_ROWS} training and {HELD_OUT_ROWS} held-out pictures to {folder}.")
