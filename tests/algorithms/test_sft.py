import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from flash.runs.directory import RunDirectory
from tests import tiny
from tests.conftest import many_held_out_rows, train_here

ROWS = [("Hi", "Hello"), ("A longer question, this one?", "No"), ("2+2", "It is four, I think.")]


def plain_loss(model, tokenizer):
    """transformers' own loss on each row alone, with the mask written out by hand."""
    total, tokens = 0, 0
    for question, answer in ROWS:
        prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        before, trained = tokenizer([prompt, f"{answer}<|im_end|>"])["input_ids"]
        labels = torch.tensor([[-100] * len(before) + trained])
        total += model(torch.tensor([before + trained]), labels=labels).loss * len(trained)
        tokens += len(trained)
    return total / tokens, tokens


@pytest.mark.parametrize(
    "settings",
    [(), ("engine.packing=true",), ("engine.packing=true", "engine.micro_batch_tokens=64")],
)
def test_losses_and_updates_match_a_plain_training_loop(make_job, project, settings):
    folder = tiny.save_model(project / "model", vocab_size=tiny.VOCAB)
    tiny.write_rows(project / "train.jsonl", [{"prompt": q, "completion": a} for q, a in ROWS])
    job = make_job(
        *(f"model={folder}", "data.eval=train.jsonl", "train.steps=3", "train.schedule=constant"),
        *settings,
        algorithm="sft",
    )

    steps = train_here(job)

    base, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    torch.manual_seed(0)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear")
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    for line in steps:
        loss, tokens = plain_loss(model, tokenizer)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert (line["loss"], line["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), rel=1e-3
        )
        assert line["tokens"] == tokens
    held_out = [line["eval_loss"] for line in job.run.metrics() if "eval_loss" in line]
    last = plain_loss(model, tokenizer)[0].item()
    assert held_out == pytest.approx([steps[0]["loss"], last], rel=1e-3)
    assert "Padding" not in job.run.events_file.read_text()


def test_an_epoch_trains_every_token_once(make_job):
    job = make_job("train.steps=null", "train.epochs=2", "train.batch_size=10", algorithm="sft")
    steps = train_here(job)
    assert [line["rows"] for line in steps] == [10, 10, 4] * 2
    assert sum(line["tokens"] for line in steps) == 2 * job.data.as_json()["trained_tokens"]


def test_sft_then_grpo_from_its_adapter(project, flash):
    sft = flash("train", "sft", "train.steps=12", "output=runs/sft")
    assert sft.code == 0, sft.err
    assert "SFT ignores environment, rollout" in sft.err
    before, after = (
        line["eval_loss"] for line in flash("runs", "show", "--json").json["evaluations"]
    )
    assert after < before - 0.5
    assert f"Held-out loss: {before:.3f} before, {after:.3f} after" in sft.out
    assert f"loss {before:.3f} -> {after:.3f}" in flash("runs", "list").out

    many_held_out_rows(project)
    grpo = flash("train", "grpo", "lora.init_from=sft", "output=runs/grpo")

    assert grpo.code == 0, grpo.err
    # SFT taught it to stop after a digit or two, where the base model runs to the limit.
    assert RunDirectory(project / "runs" / "grpo").metrics()[0]["eval_truncated"] < 0.88
