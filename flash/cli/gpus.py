"""`flash gpus`."""

from typing import Any

from flash.display.output import print_json, say, table
from flash.hardware.gpus import CATALOGUE, Gpu, why_no_verl
from flash.hardware.machine import local_gpus
from flash.hardware.requirements import gpu_findings
from flash.plan.rules import why_no_fp8
from flash.units import gib


def show_gpus(as_json: bool) -> None:
    local, listed = local_gpus(), list(CATALOGUE.values())
    if as_json:
        print_json({"local": list(map(_as_json, local)), "catalogue": list(map(_as_json, listed))})
        return
    for index, gpu in enumerate(local):
        say(
            f"GPU {index}: {gpu.name}, {gib(gpu.memory_bytes)} with {gib(gpu.used_bytes)} in use, "
            f"compute capability {gpu.capability_text}"
        )
    findings = [] if local else gpu_findings([], "vllm")
    for finding in findings:
        say(finding.detail)
    if not (local or findings):
        say("This machine has no NVIDIA GPU, so runs use the embedded backend.")
    say()
    rows = ((g.key, g.name, gib(g.memory_bytes), g.capability_text, *_supports(g)) for g in listed)
    table(rows, ("--gpu", "Card", "Memory", "Compute", "verl and vLLM", "fp8 cache"))


def _supports(gpu: Gpu) -> list[str]:
    return ["no" if why_not(gpu) else "yes" for why_not in (why_no_verl, why_no_fp8)]


def _as_json(gpu: Gpu) -> dict[str, Any]:
    return vars(gpu) | {"capability": gpu.capability_text, "fp8": not why_no_fp8(gpu)}
