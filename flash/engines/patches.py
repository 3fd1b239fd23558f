"""Every change to another library's behaviour that no extension point allows."""

import inspect
import sys
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import ray
import torch
from torch import Tensor

from flash.errors import RunError


def skip_ray_dashboard() -> None:
    """Even with the dashboard and usage statistics off, Ray starts the dashboard's process, waits
    for it, and has it ask cloud metadata addresses which cloud this is."""
    services, node = ray._private.services, ray._private.node.Node
    caller = inspect.getsource(node.start_api_server)
    expected = ("ray._private.services.start_api_server(", "if process_info is not None:")
    if not all(line in caller for line in expected):
        raise _unexpected(f"Ray {ray.__version__} starts")
    services.start_api_server = lambda *_, **__: ("", None)


def free_ray_agent_port() -> None:
    """The one port of a private Ray that is fixed, and that ray.init has no argument for."""
    parameter = ray._private.parameter
    if "dashboard_agent_listen_port" not in inspect.signature(parameter.RayParams).parameters:
        raise _unexpected(f"Ray {ray.__version__} chooses its ports")
    parameter.RayParams = partial(parameter.RayParams, dashboard_agent_listen_port=0)


def widen_logprob_kernel() -> None:
    """vLLM's kernel reads each row twice with few threads, which a large vocabulary feels."""
    from vllm.v1.worker.gpu.sample import logprob

    from flash.models.fused.operations import target_logprobs

    own, caller = logprob.compute_token_logprobs, inspect.getsource(logprob.compute_topk_logprobs)
    if "compute_token_logprobs(logits, logprob_token_ids)" not in caller:
        raise _unexpected("This vLLM computes log-probabilities")

    def compute(logits: Tensor, token_ids: Tensor) -> Tensor:
        if token_ids.shape[1] != 1 or logits.dtype != torch.float32 or not logits.is_contiguous():
            return own(logits, token_ids)
        return target_logprobs(logits, token_ids.flatten().long(), logits.shape[1])[0][:, None]

    logprob.compute_token_logprobs = compute


@cache
def count_whole_images() -> None:
    """transformers counts an image that SmolVLM does not split as no tiles, where it makes one.
    vLLM then hands the tower none of its pixels."""
    from vllm.model_executor.models.idefics3 import Idefics3ProcessingInfo

    own = Idefics3ProcessingInfo.get_num_patches
    if "return num_patches" not in inspect.getsource(own):
        raise _unexpected("This vLLM counts an image's tiles")
    Idefics3ProcessingInfo.get_num_patches = lambda info, **size: max(1, own(info, **size))


def hide_flashinfer() -> None:
    """vLLM takes FlashInfer for usable if it is installed, though most of its kernels are built
    on first use, by nvcc. Where it does not import, vLLM chooses among its other kernels.

    Remove this once vLLM's has_flashinfer() and its attention backends look for nvcc.
    """
    from vllm.utils.flashinfer import has_flashinfer

    sys.modules["flashinfer"] = None  # type: ignore[assignment]
    has_flashinfer.cache_clear()


def keep_transformers_classes() -> None:
    """vLLM's transformers backend prepares the decoder for torch.compile by rewriting its class,
    which a trainer in the same process also uses. Flash runs vLLM uncompiled.

    Remove this once vLLM decorates a subclass or an instance.
    """
    from vllm.model_executor.models.transformers.base import Base

    if not hasattr(Base, "_decorate_cls_for_torch_compile"):
        raise _unexpected("This vLLM compiles transformers' models")
    Base._decorate_cls_for_torch_compile = lambda *_, **__: None


@cache
def leave_experts_unadapted() -> None:
    """vLLM refuses any adapter for a model that does not say how to adapt its routed experts, such
    as Gemma 4 or Granite. Flash never adapts those.

    Remove this once vLLM asks only when lora_target_modules includes the experts.
    """
    from vllm.lora import model_manager
    from vllm.model_executor.utils import get_moe_expert_mapping, get_packed_modules_mapping

    own = model_manager.process_packed_modules_mapping

    def mapping(model: Any, **options: Any) -> Any:
        if get_moe_expert_mapping(model):
            return own(model, **options)
        return get_packed_modules_mapping(model)

    model_manager.process_packed_modules_mapping = mapping


@cache
def find_gpt_oss_experts() -> None:
    """vLLM has moved the experts' weights, and its loader for bfloat16 looks in the old place.

    Remove this once _load_weights_other calls remap_moe_expert_weights.
    """
    from vllm.model_executor.model_loader.weight_utils import remap_moe_expert_weights
    from vllm.model_executor.models.gpt_oss import GptOssModel

    own = GptOssModel._load_weights_other
    if list(inspect.signature(own).parameters)[-2:] != ["weights", "stacked_params_mapping"]:
        raise _unexpected("This vLLM loads gpt-oss")

    def load(model: Any, *arguments: Any) -> Any:
        *ranks, weights, stacked = arguments
        moved = remap_moe_expert_weights(weights, dict(model.named_parameters()))
        return own(model, *ranks, moved, stacked)

    GptOssModel._load_weights_other = load


@cache
def excuse_unused_gemma4_norms() -> None:
    """A layer that reads an earlier one's keys has no norm for its own, so transformers saves
    none. vLLM refuses such a checkpoint, though it never uses that norm.

    Remove this once vLLM builds no k_norm for those layers.
    """
    from vllm.model_executor.models.gemma4 import Gemma4Attention, Gemma4Model

    own = Gemma4Model.load_weights

    def load(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
        return own(model, weights) | {
            f"{name}.k_norm.weight"
            for name, layer in model.named_modules()
            if isinstance(layer, Gemma4Attention) and layer.is_kv_shared_layer
        }

    Gemma4Model.load_weights = load


def _unexpected(who_does: str) -> RunError:
    return RunError(
        f"{who_does} differently from the release Flash is tested with. "
        "Install the versions in requirements/gpu.txt.",
        "bad_config",
    )
