"""Stock verl, with hand-tuned settings, on a task from compare.py."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.task_file import read_task, score
from flash.backends.verl.compose import compose
from flash.backends.verl.hydra_strings import New, build_overrides
from flash.models.files import fetch_weights


def compute_score(data_source: str, solution_str: str, ground_truth: str, **_: Any) -> float:
    """verl's reward signature. The source names the environment."""
    return score(data_source, solution_str, ground_truth)


def write_prompts(task: dict[str, Any], path: Path) -> None:
    rows = [
        {
            "data_source": task["environment"],
            "prompt": row["prompt"],
            "reward_model": {"style": "rule", "ground_truth": row["answer"]},
            "extra_info": {"index": index},
        }
        for index, row in enumerate(task["rows"])
    ]
    pd.DataFrame(rows).to_parquet(path)


def tuned_settings(task: dict[str, Any], prompts: Path) -> dict[str, Any]:
    rollout = task["rollout"]
    per_step, group_size = rollout["prompts_per_step"], rollout["group_size"]
    return {
        "algorithm": {"adv_estimator": "grpo", "rollout_correction.bypass_mode": True},
        "data": {
            "train_files": str(prompts),
            "val_files": str(prompts),
            "shuffle": False,
            "dataloader_num_workers": 0,
            "train_batch_size": per_step,
            "max_prompt_length": rollout["max_prompt_tokens"],
            "max_response_length": rollout["max_completion_tokens"],
        },
        "actor_rollout_ref.model": {
            "path": str(fetch_weights(task["model"])),
            "lora_rank": 16,
            "lora_alpha": 32,
            "use_remove_padding": False,
            "use_fused_kernels": True,
            "enable_gradient_checkpointing": False,
            "override_config.attn_implementation": New("sdpa"),
        },
        "actor_rollout_ref.actor": {
            "optim.lr": task["train"]["learning_rate"],
            "ppo_mini_batch_size": per_step,
            "ppo_micro_batch_size_per_gpu": task["rows_a_pass"]["verl"],
            "fsdp_config.model_dtype": "bf16",
        },
        "actor_rollout_ref.rollout": {
            "name": "vllm",
            "n": group_size,
            "tensor_model_parallel_size": 1,
            "load_format": "safetensors",
            "free_cache_engine": False,
            "enable_sleep_mode": New(False),
            "max_num_seqs": per_step * group_size,
            "max_model_len": rollout["max_prompt_tokens"] + rollout["max_completion_tokens"],
            "log_prob_micro_batch_size_per_gpu": task["rows_a_pass"]["verl"],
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
            "total_training_steps": task["train"]["steps"],
            "val_before_train": False,
            "resume_mode": "disable",
        },
    }


def main() -> None:
    task = read_task()
    prompts = Path(task["steps_file"]).with_name("prompts.parquet")
    write_prompts(task, prompts)
    os.environ["VERL_FILE_LOGGER_PATH"] = task["steps_file"]
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    from verl.trainer.main_ppo import TaskRunnerV1, run_ppo

    from flash.engines.patches import skip_ray_dashboard

    skip_ray_dashboard()
    run_ppo(compose("grpo", build_overrides(tuned_settings(task, prompts))), TaskRunnerV1)


if __name__ == "__main__":
    main()
