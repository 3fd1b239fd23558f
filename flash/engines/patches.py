"""Corrections to vLLM's and Ray's behaviour that no extension point allows.

Each patch first checks the code that it changes. Each imports its own part of vLLM, so that a
process pays only for those that it applies.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import ray
from torch import Tensor

from flash.errors import RunError


def skip_ray_dashboard() -> None:
    """Even with the dashboard and usage statistics off, Ray starts the dashboard's process, waits
    for it, and has it ask cloud metadata addresses which cloud this is.

    Remove this once include_dashboard=False starts no process.
    """
    expect_source(
        f"Ray {ray.__version__} starts",
        ray._private.node.Node.start_api_server,
        "ray._private.services.start_api_server(",
        "if process_info is not None:",
    )
    ray._private.services.start_api_server = lambda *_, **__: ("", None)


def free_ray_agent_port() -> None:
    """The one port of a private Ray that is fixed, so that two runs on a machine would share it.

    Remove this once ray.init has an argument for it.
    """
    parameter = ray._private.parameter
    if "dashboard_agent_listen_port" not in inspect.signature(parameter.RayParams).parameters:
        raise unexpected_source(f"Ray {ray.__version__} chooses its ports")
    parameter.RayParams = partial(parameter.RayParams, dashboard_agent_listen_port=0)


@cache
def count_whole_images() -> None:
    """transformers counts an image that SmolVLM does not split as no tiles, where it makes one.
    vLLM then hands the tower none of its pixels.

    Remove this once transformers' get_number_of_image_patches counts that tile.
    """
    from vllm.model_executor.models.idefics3 import Idefics3ProcessingInfo

    own = Idefics3ProcessingInfo.get_num_patches
    expect_source("This vLLM counts an image's tiles", own, "return num_patches")
    Idefics3ProcessingInfo.get_num_patches = lambda info, **size: max(1, own(info, **size))


def hide_flashinfer() -> None:
    """vLLM takes FlashInfer for usable if it is installed, though most of its kernels are built
    on first use, by nvcc. Where it does not import, vLLM chooses among its other kernels.

    Remove this once vLLM's has_flashinfer() and its attention backends look for nvcc.
    """
    from vllm.utils.flashinfer import has_flashinfer

    expect_source("This vLLM looks for FlashInfer", has_flashinfer, 'find_spec("flashinfer")')
    sys.modules["flashinfer"] = None  # type: ignore[assignment]
    has_flashinfer.cache_clear()


def keep_transformers_classes() -> None:
    """vLLM's transformers backend prepares the decoder for torch.compile by rewriting its class,
    which a trainer in the same process also uses. Flash runs vLLM uncompiled.

    Remove this once vLLM decorates a subclass or an instance.
    """
    from vllm.model_executor.models.transformers.base import Base

    if not hasattr(Base, "_decorate_cls_for_torch_compile"):
        raise unexpected_source("This vLLM compiles transformers' models")
    Base._decorate_cls_for_torch_compile = lambda *_, **__: None


@cache
def leave_experts_unadapted() -> None:
    """vLLM refuses any adapter for a model that does not say how to adapt its routed experts, such
    as Gemma 4 or Granite. Flash never adapts those.

    Remove this once vLLM asks only when lora_target_modules includes the experts.
    """
    from vllm.lora import model_manager
    from vllm.model_executor.utils import get_moe_expert_mapping, get_packed_modules_mapping

    own, caller = model_manager.process_packed_modules_mapping, model_manager.LoRAModelManager
    expect_source("This vLLM adapts experts", caller.__init__, "= process_packed_modules_mapping(")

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
        raise unexpected_source("This vLLM loads gpt-oss")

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
    expect_source(
        "This vLLM builds Gemma 4", Gemma4Attention.__init__, "self.k_norm =", "is_kv_shared_layer"
    )

    def load(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
        return own(model, weights) | {
            f"{name}.k_norm.weight"
            for name, layer in model.named_modules()
            if isinstance(layer, Gemma4Attention) and layer.is_kv_shared_layer
        }

    Gemma4Model.load_weights = load


@cache
def accept_weight_only_fp8_blocks() -> None:
    """With no quantised activations, vLLM passes None where it then asserts False.

    Remove this once CompressedTensorsW8A16Fp8 loads such a checkpoint.
    """
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
        CompressedTensorsW8A16Fp8 as Scheme,
    )

    own = Scheme.process_weights_after_loading
    expect_source("This vLLM loads FP8 weights", own, "assert self.is_static_input_scheme is False")

    def process(scheme: Any, layer: Any) -> None:
        scheme.is_static_input_scheme = bool(scheme.is_static_input_scheme)
        own(scheme, layer)

    Scheme.process_weights_after_loading = process


def expect_source(who_does: str, function: Callable[..., Any], *lines: str) -> None:
    source = inspect.getsource(function)
    if not all(line in source for line in lines):
        raise unexpected_source(who_does)


def unexpected_source(who_does: str) -> RunError:
    return RunError(
        f"{who_does} differently from the release Flash is tested with. "
        "Install the versions in requirements/gpu.txt.",
        "bad_config",
    )
