"""Times stock verl, with hand-tuned settings, on the workload of a Flash config.

    python benchmarks/tuned_verl.py examples/gsm8k/grpo.yaml train.steps=15

It uses the same model, prompts, lengths, reward, LoRA and learning rate, and prints the median
step time without the first step. It needs the gpu extra and an NVIDIA GPU.
"""

import json
import os
import sys
import time
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd

from flash.backends.verl.compose import compose
from flash.backends.verl.hydra_strings import New, build_overrides
from flash.config.load import load_config
from flash.config.schema import RunConfig
from flash.data.store import Example
from flash.environments.reward import Reward
from flash.models.files import fetch_weights
from flash.workers.inputs import Inputs, read_inputs, scratch_folder

cached_reward = cache(Reward)


def compute_score(data_source: str, solution_str: str, ground_truth: str, **_: Any) -> float:
    """verl's reward signature. The source names the environment, and the truth is the row."""
    example = Example("", json.loads(ground_truth), [{"role": "user", "content": ""}], [])
    return cached_reward(data_source).score(example, solution_str).value or 0.0


def write_prompts(config: RunConfig, inputs: Inputs, path: Path) -> None:
    assert inputs.data
    store = inputs.data.train.examples
    rows = [
        {
            "data_source": config.environment,
            "prompt": example.messages,
            "reward_model": {"style": "rule", "ground_truth": json.dumps(example.row)},
            "extra_info": {"index": index},
        }
        for index, example in enumerate(store)
    ]
    pd.DataFrame(rows).to_parquet(path)


def tuned_settings(config: RunConfig, inputs: Inputs, prompts: Path) -> dict[str, Any]:
    rollout, sequences = config.rollout, inputs.workload.sequences_per_step
    return {
        "algorithm": {"adv_estimator": "grpo", "rollout_correction.bypass_mode": True},
        "data": {
            "train_files": str(prompts),
            "val_files": str(prompts),
            "train_batch_size": rollout.prompts_per_step,
            "max_prompt_length": rollout.max_prompt_tokens,
            "max_response_length": rollout.max_completion_tokens,
        },
        "actor_rollout_ref.model": {
            "path": str(fetch_weights(config.model)),
            "lora_rank": config.lora.rank,
            "lora_alpha": config.lora.alpha,
            "use_remove_padding": False,
            "use_fused_kernels": True,
            "enable_gradient_checkpointing": False,
            "override_config.attn_implementation": New("sdpa"),
        },
        "actor_rollout_ref.actor": {
            "optim.lr": config.train.learning_rate,
            "ppo_mini_batch_size": rollout.prompts_per_step,
            "ppo_micro_batch_size_per_gpu": sequences,
            "fsdp_config.model_dtype": "bf16",
        },
        "actor_rollout_ref.rollout": {
            "name": "vllm",
            "n": rollout.group_size,
            "tensor_model_parallel_size": 1,
            "load_format": "safetensors",
            "free_cache_engine": False,
            "enable_sleep_mode": New(False),
            "max_num_seqs": sequences,
            "log_prob_micro_batch_size_per_gpu": sequences,
            "gpu_memory_utilization": 0.3,
            "agent.num_workers": 2,
            "checkpoint_engine.update_weights_bucket_megabytes": 256,
        },
        "reward": {"num_workers": 2, "custom_reward_function.path": str(Path(__file__).absolute())},
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "ray_kwargs.ray_init": New({"include_dashboard": False, "address": "local"}),
        "trainer": {
            "n_gpus_per_node": 1,
            "logger": ["console", "file"],
            "total_training_steps": inputs.steps,
            "val_before_train": False,
            "resume_mode": "disable",
        },
    }


def main() -> None:
    loaded = load_config("grpo", Path(sys.argv[1]), sys.argv[2:])
    with scratch_folder() as scratch:
        inputs = read_inputs(loaded, scratch)
        prompts, metrics = scratch / "prompts.parquet", scratch / "metrics.jsonl"
        write_prompts(loaded.config, inputs, prompts)
        os.environ["VERL_FILE_LOGGER_PATH"] = str(metrics)
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        started = time.monotonic()
        from verl.trainer.main_ppo import TaskRunnerV1, run_ppo

        from flash.backends.verl.child.patches import skip_ray_dashboard

        skip_ray_dashboard()
        overrides = build_overrides(tuned_settings(loaded.config, inputs, prompts))
        run_ppo(compose("grpo", overrides), TaskRunnerV1)
        seconds = time.monotonic() - started
        steps = [json.loads(line)["data"] for line in metrics.read_text().splitlines()][1:]
    keys = ("timing_s/step", "timing_s/gen", "timing_s/update_actor", "timing_s/update_weights")
    result = {key: median(step[key] for step in steps) for key in (*keys, "response_length/mean")}
    result["start_up_and_first_step"] = seconds - sum(step["timing_s/step"] for step in steps)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
