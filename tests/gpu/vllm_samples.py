"""Samples from a model and its adapter with vLLM alone, as someone without Flash would.

python -m tests.gpu.vllm_samples MODEL ADAPTER OUTPUT [--patched]
"""

import json
import os
import sys
from pathlib import Path
from random import Random

from flash.engines.patches import hide_flashinfer
from flash.engines.vllm.prepare import prepare_vllm

SEQUENCES, PROMPT_TOKENS, COMPLETION_TOKENS = 8, 50, 48
TEXT_TOKENS = range(3, 259)


def main(model: str, adapter: str, output: str, *flags: str) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_FLASHINFER_SAMPLER="0")
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    # This and the gated-delta backend are what vLLM needs where there is no CUDA toolkit.
    hide_flashinfer()
    if "--patched" in flags:
        prepare_vllm(model)
    _spare_a_process(model)
    engine = LLM(
        model,
        gdn_prefill_backend="triton",
        enable_lora=True,
        enforce_eager=True,
        skip_tokenizer_init=True,
        language_model_only=True,
        max_model_len=128,
        max_num_seqs=SEQUENCES,
        max_num_batched_tokens=1024,
        kv_cache_memory_bytes=1 << 28,
        gpu_memory_utilization=0.02,
    )
    prompts = [Random(n).choices(TEXT_TOKENS, k=PROMPT_TOKENS) for n in range(SEQUENCES)]
    sampling = SamplingParams(
        max_tokens=COMPLETION_TOKENS, allowed_token_ids=[*TEXT_TOKENS], logprobs=0, detokenize=False
    )
    results = engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        sampling,
        lora_request=LoRARequest("adapter", 1, adapter),
    )
    samples = []
    for prompt, result in zip(prompts, results, strict=True):
        tokens, tops = result.outputs[0].token_ids, result.outputs[0].logprobs
        logprobs = [top[token].logprob for token, top in zip(tokens, tops, strict=True)]
        samples.append({"tokens": [*prompt, *tokens], "logprobs": logprobs})
    Path(output).write_text(json.dumps(samples))


def _spare_a_process(model: str) -> None:
    """vLLM would import itself in another process, just to look at the class."""
    from vllm.model_executor.models import ModelRegistry

    (name,) = json.loads(Path(model, "config.json").read_bytes())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


if __name__ == "__main__":
    main(*sys.argv[1:])
