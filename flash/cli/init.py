"""`flash init`: small tasks that a laptop can learn in minutes."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from flash.cli.image_template import image_template
from flash.cli.text_templates import multi_turn_data, single_turn_data, tools_data
from flash.display.output import say
from flash.errors import InputError, suggest
from flash.launch.advice import short_path

TEMPLATES = ("flash.yaml", "environment.py")
KINDS = ("single-turn", "multi-turn", "tools", "images")


def init_project(folder: Path, template: str = "single-turn") -> None:
    contents = _contents(template)
    tops = list(dict.fromkeys(name.partition("/")[0] for name in contents))
    try:
        if taken := [name for name in tops if (folder / name).exists()]:
            raise InputError(
                f"{folder.absolute()} already has {', '.join(taken)}, and nothing was written. "
                "Name a new folder: flash init DIR."
            )
        for name, content in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        raise InputError(f"{folder}: cannot be written ({error.strerror}).") from None
    config = "" if folder == Path() else f" {short_path(folder / 'flash.yaml')}"
    say(f"Wrote {', '.join(tops)}. Next:")
    if "sft.yaml" in contents:
        say(f"  flash train sft {short_path(folder / 'sft.yaml')}")
    say(f"  flash check grpo{config}\n  flash train grpo{config}")


def _contents(template: str) -> Mapping[str, str | bytes]:
    if template == "single-turn":
        return _written("", TEMPLATES) | single_turn_data()
    if template == "multi-turn":
        return _written(template, TEMPLATES) | multi_turn_data()
    if template == "tools":
        return _written(template, (*TEMPLATES, "sft.yaml")) | tools_data()
    if template == "images":
        return image_template()
    advice = suggest(template, KINDS, f"The templates are: {', '.join(KINDS)}.")
    raise InputError(f"There is no template '{template}'. {advice}")


def _written(folder: str, names: tuple[str, ...]) -> dict[str, str]:
    return {name: (files("flash.cli") / "template" / folder / name).read_text() for name in names}
