"""TRL's GRPOTrainer on a task from compare.py, with colocated vLLM if there is a GPU.

It runs in an environment of its own, with trl[vllm] and peft.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.task_file import read_task, report_step, score

HAS_GPU = torch.cuda.is_available()


def now() -> float:
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Recorder(TrainerCallback):
    def __init__(self, task: dict[str, Any]) -> None:
        self._task, self._line = task, defaultdict(float)

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started = now()
            result = function(*arguments, **keywords)
            self._line[f"{name}_seconds"] += now() - started
            return result

        return call

    def reward(
        self, completions: list[Any], completion_ids: list[Any], answer: list[str], **_: Any
    ) -> list[float]:
        texts = [turns[-1]["content"] for turns in completions]
        rewards = [score(self._task["environment"], *x) for x in zip(texts, answer, strict=True)]
        self._line |= {"reward": fmean(rewards), "tokens": sum(map(len, completion_ids))}
        return rewards

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._started = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        line, ended = self._line, now()
        line["update_seconds"] -= line["rollout_seconds"]
        del line["rollout_seconds"]
        line["generate_seconds"] -= line["sync_seconds"]
        report_step(self._task, line | {"step_seconds": ended - self._started})
        self._line, self._started = defaultdict(float), ended


def settings(task: dict[str, Any]) -> dict[str, Any]:
    rollout = task["rollout"]
    sequences = rollout["prompts_per_step"] * rollout["group_size"]
    return {
        "use_cpu": not HAS_GPU,
        "bf16": HAS_GPU,
        "model_init_kwargs": {"dtype": torch.bfloat16 if HAS_GPU else torch.float32},
        "use_vllm": HAS_GPU,
        "vllm_mode": "colocate",
        "vllm_max_model_length": rollout["max_prompt_tokens"] + rollout["max_completion_tokens"],
        # By default, each of these two costs TRL a forward pass that Flash does not make.
        "gradient_checkpointing": False,
        "vllm_importance_sampling_correction": False,
        "per_device_train_batch_size": task["rows_a_pass"]["trl"],
        "gradient_accumulation_steps": sequences // task["rows_a_pass"]["trl"],
        "num_generations": rollout["group_size"],
        "max_completion_length": rollout["max_completion_tokens"],
        "max_steps": task["train"]["steps"],
        "learning_rate": task["train"]["learning_rate"],
        "lr_scheduler_type": "constant",
        "shuffle_dataset": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def main() -> None:
    task = read_task()
    recorder = Recorder(task)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    with tempfile.TemporaryDirectory() as output:
        config, rows = GRPOConfig(output, **settings(task)), Dataset.from_list(task["rows"])
        trainer = GRPOTrainer(
            task["model"], recorder.reward, config, rows, callbacks=[recorder], peft_config=lora
        )
        # In TRL, each of these holds the next.
        phases = [
            (trainer, "training_step", "update"),
            (trainer, "_generate_and_score_completions", "rollout"),
            (trainer, "_generate_single_turn", "generate"),
            *([(trainer.vllm_generation, "sync_weights", "sync")] if HAS_GPU else []),
        ]
        for owner, method, name in phases:
            setattr(owner, method, recorder.timed(name, getattr(owner, method)))
        trainer.train()


if __name__ == "__main__":
    main()
