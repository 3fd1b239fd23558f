"""Times TRL's GRPOTrainer on a CPU, on the task that `flash init` writes.

    python benchmarks/trl_grpo_cpu.py quickstart/train.jsonl

Prints the median step time without the first step. Run it in an environment of its own, with trl
and peft.
"""

import json
import sys
import tempfile
import time
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from varied_reward import reward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "Be brief."}
STEPS, PROMPTS, GROUP_SIZE, COMPLETION_TOKENS = 8, 4, 8, 12


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(time.perf_counter())


def rewards(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [reward(turns[-1]["content"]) for turns in completions]


def main() -> None:
    rows = Dataset.from_json(sys.argv[1]).map(
        lambda row: {"prompt": [SYSTEM, {"role": "user", "content": row["prompt"]}]}
    )
    clock = Clock()
    with tempfile.TemporaryDirectory() as output:
        config = GRPOConfig(
            output,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": torch.float32},
            gradient_checkpointing=False,
            per_device_train_batch_size=PROMPTS * GROUP_SIZE,
            num_generations=GROUP_SIZE,
            max_completion_length=COMPLETION_TOKENS,
            max_steps=STEPS,
            learning_rate=1e-6,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        GRPOTrainer(MODEL, rewards, config, rows, callbacks=[clock], peft_config=lora).train()
    print(json.dumps({"step_seconds": median(b - a for a, b in pairwise(clock.step_ends))}))


if __name__ == "__main__":
    main()
