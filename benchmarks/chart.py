"""Draws docs/speed.svg from benchmarks/results/speed*.json.

python -m benchmarks.chart
"""

import json
from collections.abc import Iterator

from benchmarks.workloads import ROOT
from flash.runs.jsonl import Record

TITLES = {
    "real": "4B shape, random weights: 8 x 8 x 1,024 tokens",
    "small": "SmolLM2-135M: 16 x 8 x 256 tokens",
    "1.7b": "SmolLM2-1.7B on GSM8K: 16 x 8 x 400 tokens",
    "4b-24gib": "4B shape within 24 GiB: 8 x 8 x 1,024 tokens",
    "8b-4bit-24gib": "8B shape in 4 bits within 24 GiB: 8 x 8 x 1,024 tokens",
    "moe": "3B mixture of experts: 8 x 8 x 256 tokens",
}
SIDES = {
    "flash": "Flash",
    "trl": "TRL",
    "unsloth": "Unsloth",
    "verl": "Tuned verl",
    "floor": "Floor",
}
COLOURS = {"generate": "#2f6fb0", "update": "#e08a2e", "sync": "#3f9b6d", "other": "#9aa3ad"}
WIDTH, LEFT, LONGEST_BAR, ROW = 680, 100, 500, 28


def text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def bar(name: str, result: Record, scale: float, y: int) -> Iterator[str]:
    seconds = {phase: result.get(f"{phase}_seconds", 0) for phase in COLOURS}
    seconds["other"] = max(0, result["step_seconds"] - sum(seconds.values()))
    yield text(LEFT - 10, y + 15, name, 'text-anchor="end"')
    x = LEFT
    for phase, colour in COLOURS.items():
        yield box(x, y, seconds[phase] * scale, 20, colour)
        x += seconds[phase] * scale
    yield text(x + 8, y + 15, f"{result['step_seconds']:.2f} s")


def timed_sides(results: Record) -> Record:
    return {name: results[k] for k, name in SIDES.items() if "step_seconds" in results.get(k, {})}


def draw(*hosts: Record) -> str:
    shapes, y = [text(16, 26, "Seconds a GRPO step. Each panel is from one host.")], 40
    panels = [
        (f"{title} ({host['gpu'].split()[1]})", sides)
        for task, title in TITLES.items()
        for host in hosts
        if len(sides := timed_sides(host.get(task, {}))) > 1
    ]
    for title, sides in panels:
        scale = LONGEST_BAR / max(result["step_seconds"] for result in sides.values())
        shapes.append(text(16, y + 20, title, 'font-weight="bold"'))
        for name, result in sides.items():
            y += ROW
            shapes += bar(name, result, scale, y + 4)
        y += ROW + 8
    for index, (phase, colour) in enumerate(COLOURS.items()):
        x = LEFT + 110 * index
        shapes += [box(x, y + 6, 12, 12, colour), text(x + 18, y + 17, phase)]
    size = f'width="{WIDTH}" height="{y + 32}" font-family="sans-serif" font-size="14"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size}>'
    return "\n".join([opening, box(0, 0, WIDTH, y + 32, "white"), *shapes, "</svg>\n"])


if __name__ == "__main__":
    folder = ROOT / "benchmarks/results"
    files = [folder / "speed.json", *sorted(folder.glob("speed-*.json"))]
    measured = [json.loads(file.read_bytes()) for file in files]
    (ROOT / "docs/speed.svg").write_text(draw(*measured))
