"""`flash export`."""

from pathlib import Path

from flash.display.output import print_json, say
from flash.display.progress import waiting
from flash.export.export import Options, export
from flash.launch.advice import short_path
from flash.launch.trained import Trained


def show_export(trained: Trained, target: Path, options: Options, as_json: bool) -> None:
    with waiting("reading the model") as observe:
        result = export(trained, target, options, observe)
    if as_json:
        print_json(result)
        return
    path, check = Path(result["path"]), result["check"]
    size = sum((path / name).stat().st_size for name in result["files"]) / 1e6
    kind = "merged model" if result["merged"] else "adapter"
    say(
        f"Wrote the {kind} to {short_path(path)} ({result['dtype']}, {size:,.0f} MB).", "bold green"
    )
    say(
        f"On {check['tokens']:,} tokens, its logits differ from the trained model's by "
        f"{check['share']:.2%} of what the adapter changes."
    )
    if result["url"]:
        say(f"Pushed, as a {'public' if options.public else 'private'} model: {result['url']}")
