"""`flash runs report`."""

from pathlib import Path

from flash.display.output import print_json, say, warn
from flash.launch.advice import short_path
from flash.report.page import write_report


def show_report(names: list[str], target: Path | None, megabytes: float, as_json: bool) -> None:
    path = write_report(names, target, megabytes, warn)
    size = path.stat().st_size
    if as_json:
        print_json({"path": str(path), "bytes": size})
    else:
        say(f"Wrote {short_path(path)} ({size / 1e6:.2f} MB). Open it in a browser.")
