"""What an adapter covers, and the files it is stored in."""

from dataclasses import dataclass

WEIGHTS_FILE = "adapter_model.safetensors"
CONFIG_FILE = "adapter_config.json"


@dataclass(frozen=True)
class AdapterSpec:
    rank: int
    alpha: int
    targets: list[str]
    """Module name endings, as peft takes them."""
    parameters: int
    init_from: str | None = None
    base_revision: str | None = None
    """The commit of a Hub base model, which peft stores as `revision`."""
    vllm_problem: str | None = None
    """Why vLLM can take this adapter only merged into the weights."""
