"""What the pinned vLLM cannot run. `make gpu-test` holds these lists to its registry."""

from flash.errors import InputError
from flash.models.facts import ModelShape


def _architectures(causal: str, with_tower: str) -> set[str]:
    return {f"{name}ForCausalLM" for name in causal.split()} | {
        f"{name}ForConditionalGeneration" for name in with_tower.split()
    }


# vLLM runs other architectures through transformers' code, if that lets it supply the attention.
NATIVE_ONLY = _architectures(
    "Bloom Falcon FalconH1 FalconMamba GPTBigCode GPTJ Jamba Mamba Mamba2 Mpt Nemotron NemotronH "
    "OlmoHybrid Qwen3Next Qwen3_5 Qwen3_5Moe StableLm Zamba2",
    "MiniCPMV4_6 Qwen3_5 Qwen3_5Moe",
)
WITHOUT_LORA = {"GPT2LMHeadModel"} | _architectures(
    "Bloom Cohere2Moe Dbrx DeepseekV4 Falcon FalconMamba Fuyu Gemma3n GPTJ GPTNeoX HrmText Mamba "
    "Mamba2 Mpt Persimmon StableLm Starcoder2 Zamba2",
    "Aria AyaVision Chameleon Cohere2Vision Gemma3n LlavaNext LlavaNextVideo LlavaOnevision "
    "MiniCPMV4_6 PaddleOCRVL",
)


def check_vllm_support(model: ModelShape, adapter_problem: str | None, merges: bool) -> None:
    """A merged adapter is only other weights, so it needs nothing of vLLM's LoRA layers."""
    embedded = "worker.backend=embedded, which is slower"
    if not (model.lets_vllm_attend or model.architecture in NATIVE_ONLY):
        raise InputError(f"vLLM cannot run {model.name}, a {model.architecture}. Set {embedded}.")
    if merges:
        return
    if model.architecture in WITHOUT_LORA:
        raise InputError(
            f"vLLM cannot apply an adapter to {model.name}, a {model.architecture}. Set "
            f"{embedded}. It can serve the result of 'flash export --merge'."
        )
    if adapter_problem:
        raise InputError(
            f"{adapter_problem} In a new run, leave it out of lora.targets. For an adapter that "
            f"has it, set {embedded}, or use the result of 'flash export --merge'."
        )
