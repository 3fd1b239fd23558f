"""Times TRL's SFTTrainer with packing, in trained tokens a second.

    python benchmarks/trl_sft.py MODEL train.jsonl 6940 27750

Rows have `question` and `answer`, and only answers are trained. Each number is a step's size in
tokens, to match a Flash run's `input_tokens`. Run it in an environment of its own, with trl and
peft: verl cannot share one with a current TRL.
"""

import json
import sys
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

PACK_TOKENS = 1024
STEPS, WARM_UP_STEPS = 30, 5


class TimedTrainer(SFTTrainer):
    marks: list[tuple[float, int, int]]
    """When each step began, its tokens, and its trained tokens."""

    def training_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        trained = int((inputs["labels"] != -100).sum())
        self.marks.append((time.perf_counter(), inputs["input_ids"].numel(), trained))
        return super().training_step(model, inputs, *args, **kwargs)


def measure(model: str, rows: Dataset, step_tokens: int, strategy: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as output:
        config = SFTConfig(
            output,
            packing=True,
            packing_strategy=strategy,
            max_length=PACK_TOKENS,
            per_device_train_batch_size=round(step_tokens / PACK_TOKENS),
            max_steps=STEPS + 1,
            learning_rate=5e-4,
            bf16=True,
            model_init_kwargs={"dtype": torch.bfloat16},
            gradient_checkpointing=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = TimedTrainer(model, config, train_dataset=rows, peft_config=lora)
        trainer.marks = []
        trainer.train()
    *steps, (ended, _, _) = trainer.marks[WARM_UP_STEPS:]
    seconds = ended - steps[0][0]
    return {
        "strategy": strategy,
        "tokens_per_step": sum(tokens for _, tokens, _ in steps) / len(steps),
        "step_seconds": seconds / len(steps),
        "trained_tokens_per_second": sum(trained for _, _, trained in steps) / seconds,
    }


def main() -> None:
    model, path, *sizes = sys.argv[1:]
    rows = Dataset.from_json(path).map(
        lambda row: {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        },
        remove_columns=["question", "answer"],
    )
    # bfd, the default, keeps examples apart. wrapped lets them see each other, and is cheaper.
    for strategy in ("wrapped", "bfd"):
        for size in sizes:
            print(json.dumps(measure(model, rows, int(size), strategy)), flush=True)


if __name__ == "__main__":
    main()
