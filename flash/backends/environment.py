"""The environment variables that a backend's processes start with."""

import os

from flash.runs.events import EVENTS_VARIABLE

ENGINE_VENDOR = "flash"
# The order of nvidia-smi, which the plan was made from. CUDA's own is fastest first.
CARD_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
_VERL_DEFAULTS = CARD_ORDER | {
    "NCCL_DEBUG": "WARN",
    "RAY_DEDUP_LOGS": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    # Even where nvcc is at hand, building it would delay the first step.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_HOST_IP": "127.0.0.1",
}


def verl_environment() -> dict[str, str]:
    environment = unless_set(_VERL_DEFAULTS)
    for name in {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"} & os.environ.keys():
        # vLLM's sleep allocator rejects it. The trainer turns it on for itself.
        options = os.environ[name].split(",")
        environment[name] = ",".join(o for o in options if "expandable_segments" not in o)
    return environment | {"VERL_ENGINE_VENDOR": ENGINE_VENDOR}


def environment_for_every_node() -> dict[str, str]:
    """A running cluster's workers inherit nothing from here. Ray lists these, so none is secret."""
    names = {*verl_environment(), EVENTS_VARIABLE, "VERL_USE_EXTERNAL_MODULES"}
    return {name: os.environ[name] for name in names & os.environ.keys()}


def unless_set(defaults: dict[str, str]) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in defaults.items()}
