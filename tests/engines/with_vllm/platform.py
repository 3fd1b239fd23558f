"""Lets vLLM's GPU worker run on a CPU. Only what needs the card itself has a stand-in.

Triton's interpreter runs the kernels that prepare inputs. It is too slow to draw random numbers.
"""

from contextlib import nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock, create_autospec

import torch
import vllm.platforms
from torch.nn.functional import rms_norm, scaled_dot_product_attention
from vllm.platforms import Platform, PlatformEnum

from tests.engines.with_vllm import interpreter

allocator = MagicMock(**{"get_current_usage.return_value": 0})
allocator.use_memory_pool = lambda tag: nullcontext()


class Cpu(Platform):
    """Out of tree, so that vLLM's layers use their plain torch code."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    def get_attn_backend_cls(self, *_, **__):
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    def get_punica_wrapper(self):
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    def get_current_memory_usage(self, device=None):
        return 0

    def get_global_graph_pool(self):
        return None

    def is_sleep_mode_available(self):
        return True

    def manual_seed_all(self, seed):
        pass

    def support_static_graph_mode(self):
        return True


def init_device(worker):
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    worker.device, worker.init_snapshot = torch.device("cpu"), SimpleNamespace(free_memory=0)
    gpu_worker.init_worker_distributed_environment(worker.vllm_config, 0, None, 0, "gloo")
    worker.model_runner = GPUModelRunner(worker.vllm_config, worker.device)


def capture(manager, create_forward, _title):
    """Like a graph, a replay reads the buffers that it was captured with, and nothing newer."""
    from vllm.config import CUDAGraphMode

    for graph in manager._capture_descs[CUDAGraphMode.FULL]:
        forward = create_forward(graph, warmup=False)[0]
        manager.graphs[graph] = SimpleNamespace(replay=partial(forward, CUDAGraphMode.NONE))
    manager._graphs_captured = True


def write_cache(key, value, key_cache, value_cache, slots, *_):
    used, size = (slots >= 0).nonzero()[:, 0], key_cache.shape[1]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[used] // size, slots[used] % size] = new[used]


def attend(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **_):
    starts = cu_seqlens_q.tolist()
    for start, end, length, blocks in zip(starts, starts[1:], seqused_k, block_table, strict=False):
        if end > start:
            cached = (cache[blocks].flatten(0, 1)[:length].transpose(0, 1) for cache in (k, v))
            mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - end + start)
            out[start:end] = scaled_dot_product_attention(
                q[start:end].transpose(0, 1), *cached, mask, scale=softmax_scale, enable_gqa=True
            ).transpose(0, 1)


def norm_and_rotate(qkv, num_heads_q, num_heads_k, num_heads_v, head_dim, eps, *rest):
    q_weight, k_weight, cos_sin_cache, is_neox, position_ids = rest
    assert is_neox
    heads = qkv.unflatten(1, (-1, head_dim)).split([num_heads_q, num_heads_k, num_heads_v], 1)
    cos, sin = cos_sin_cache[position_ids, None].chunk(2, -1)
    for part, weight in zip(heads, (q_weight, k_weight), strict=False):
        first, second = rms_norm(part, (head_dim,), weight, eps).chunk(2, -1)
        part.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def gumbel_sample(logits, rows, temperatures, seeds, positions, apply_temperature, use_fp64):
    """As in vLLM's kernel, the noise depends on a request's seed and position alone."""
    assert not apply_temperature
    noise = torch.zeros(logits.shape)
    for own, row, position in zip(noise, rows, positions, strict=True):
        if temperatures[row]:
            seed = hash((int(seeds[row]), int(position)))
            own.exponential_(generator=torch.Generator().manual_seed(seed)).log_()
    return (logits - noise).argmax(-1)


def draw(logits, temperatures, seeds, positions):
    scaled, rows = logits / temperatures.where(temperatures > 0, 1)[:, None], range(len(logits))
    tokens = gumbel_sample(scaled, rows, temperatures, seeds, positions[rows], False, False)
    return tokens, logits.float().log_softmax(1)[rows, tokens]


def install():
    interpreter.speed_up()
    interpreter.multiply_bfloat16()
    vllm.platforms._current_platform = Cpu()
    vllm.utils.torch_utils.PIN_MEMORY = False
    # vLLM's own stand-ins for streams, events and pinned memory.
    import_module("vllm.v1.worker.cpu.shm")
    from vllm import _custom_ops
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends import triton_attn
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
    from vllm.v1.worker.gpu.sample import sampler

    from flash.engines.vllm import strides, tuned_worker

    # Their kernels are slow to interpret, so only test_decoding.py has them.
    tuned_worker.fuse_decoding, strides.draw = lambda *_: None, draw
    # It would import vLLM again for each model.
    registry._run_in_subprocess = lambda function: function()
    torch.cuda.mem_get_info = lambda: (0, 0)
    gpu_worker.get_mem_allocator_instance = lambda: allocator
    gpu_worker.Worker.init_device = init_device
    gpu_worker.kernel_warmup = gpu_worker.warmup_kernels = lambda *_: None
    CudaGraphManager.capture = capture
    sampler.gumbel_sample = gumbel_sample
    triton_attn.unified_attention = attend
    triton_attn.triton_reshape_and_cache_flash = write_cache
    _custom_ops.fused_qk_norm_rope = create_autospec(
        _custom_ops.fused_qk_norm_rope, side_effect=norm_and_rotate
    )
