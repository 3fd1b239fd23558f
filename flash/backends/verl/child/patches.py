"""Every change to another library's behaviour that no extension point allows."""

import inspect
from functools import cache, partial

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


def _unexpected(who_does: str) -> RunError:
    return RunError(
        f"{who_does} differently from the release Flash is tested with. "
        "Install the versions in requirements/gpu.txt.",
        "bad_config",
    )
