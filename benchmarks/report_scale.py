"""How long a report of 10,000 made-up steps takes to write and to open. Needs Chromium.

python -m benchmarks.report_scale FOLDER
"""

import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.workloads import ROOT
from flash.runs.directory import RunDirectory

STEPS, GROUPS, GROUP_SIZE = 10_000, 16, 8
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")
SEARCH = """() => {
  const [box, started] = [document.getElementById("search"), performance.now()];
  box.value = "step 5000";
  box.dispatchEvent(new Event("input"));
  return performance.now() - started;
}"""


def make_run(folder: Path) -> RunDirectory:
    run = RunDirectory(shutil.copytree(ROOT / "tests/fixtures/format-1/killed", folder))
    line, chance = run.metrics()[1], random.Random(0)
    sample = json.loads(run.samples_file.read_bytes().splitlines()[0]) | {"split": "train"}
    with run.metrics_file.open("w") as metrics, run.samples_file.open("w") as samples:
        for step in range(1, STEPS + 1):
            values = {name: step / STEPS + chance.random() for name in line}
            metrics.write(json.dumps(values | {"step": step}) + "\n")
            for group in range(GROUPS):
                own = {"step": step, "group": group, "completion": f"step {step} " * 50}
                samples.write((json.dumps(sample | own) + "\n") * GROUP_SIZE)
    return run


def main(folder: Path) -> None:
    run, started = make_run(folder), time.perf_counter()
    subprocess.run([sys.executable, "-m", "flash", "runs", "report", run.path], check=True)
    size = run.samples_file.stat().st_size / 1e6
    print(f"written in {time.perf_counter() - started:.1f} s, from {size:,.0f} MB of samples")
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in QUIET)]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, started = browser.new_page(offline=True), time.perf_counter()
        page.goto((run.path / "report.html").as_uri())
        print(f"opened in {time.perf_counter() - started:.1f} s")
        print(f"searched in {page.evaluate(SEARCH):.0f} ms")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
