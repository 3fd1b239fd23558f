"""The least that a step could take: bare vLLM generating a task's batch, and one forward and
backward pass over it.

vLLM has its own defaults, compilation included, and no adapter or log-probabilities. The pass is
the fastest at hand, which is Flash's, without the optimizer.
"""

import os
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.task_file import read_task, report_step
from flash.config.schema import LoraConfig
from flash.models.adapted import AdaptedModel, load_base
from flash.models.files import fetch_weights
from flash.models.lora import resolve_adapter
from flash.models.shape import build_skeleton
from flash.trainer.fusion_probe import enable_fusion
from flash.trainer.interface import TrainSequence
from flash.trainer.logprobs import TokenScorer
from flash.trainer.micro_batches import lay_out
from flash.trainer.packing_probe import enable_packing
from flash.trainer.passes import split

ENGINE_SHARE = 0.3
VALUES_A_PASS = 9000 * 2560


def load_learner(folder: Path, vocab_size: int) -> tuple[AdaptedModel, TokenScorer]:
    spec = resolve_adapter(build_skeleton(folder, False), LoraConfig())
    base = load_base(folder, torch.bfloat16, False, torch.device("cuda"))
    model = AdaptedModel(base, spec, 0, "")
    scorer = TokenScorer(model, vocab_size, 1.0)
    assert not enable_packing(model, scorer, vocab_size)
    assert not enable_fusion(model, scorer, vocab_size, packing=True)
    return model, scorer


def main() -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    task = read_task()
    rollout, folder = task["rollout"], fetch_weights(task["model"])
    per_step, group_size = rollout["prompts_per_step"], rollout["group_size"]
    engine = LLM(
        str(folder),
        gpu_memory_utilization=ENGINE_SHARE,
        max_num_seqs=per_step * group_size,
        max_model_len=rollout["max_prompt_tokens"] + rollout["max_completion_tokens"],
    )
    params = SamplingParams(max_tokens=rollout["max_completion_tokens"], detokenize=False)
    tokenizer, vocab_size = engine.get_tokenizer(), engine.model_config.get_vocab_size()
    model, scorer = load_learner(folder, vocab_size)
    budget = VALUES_A_PASS // model.module.config.hidden_size
    for first in range(0, len(task["rows"]), per_step):
        chats = [row["prompt"] for row in task["rows"][first : first + per_step]]
        prompts = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=False
        )
        requests = [{"prompt_token_ids": prompt} for prompt in prompts for _ in range(group_size)]
        engine.reset_prefix_cache()
        started = time.perf_counter()
        results = engine.generate(requests, params, use_tqdm=False)
        generated = time.perf_counter()
        sequences = []
        for result in results:
            tokens = np.array([*result.prompt_token_ids, *result.outputs[0].token_ids])
            trained = np.arange(len(result.prompt_token_ids), len(tokens))
            sequences.append(TrainSequence(tokens, trained, 1.0))
        for one in split(sequences, budget, packing=True):
            scorer.score(lay_out(one, True, model.device)).logprobs_T.mean().backward()
        torch.cuda.synchronize()
        ended = time.perf_counter()
        line = {"generate_seconds": generated - started, "update_seconds": ended - generated}
        tokens = sum(len(sequence.trained) for sequence in sequences)
        report_step(task, line | {"step_seconds": ended - started, "tokens": tokens})


if __name__ == "__main__":
    main()
