"""Every faster way of computing gives the plain way's result."""

import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from flash.config.schema import LoraConfig
from flash.errors import RunError
from flash.models import recompute
from flash.models.adapted import AdaptedModel, load_base
from flash.models.fused import layers
from flash.models.lora import resolve_adapter
from flash.models.merge import Merger, round_at_random
from flash.models.shape import build_skeleton, read_shape
from flash.models.tokenizer import load_chat
from flash.plan.memory import SHARED_PROMPT_COST
from flash.runs.job import PROSE
from flash.trainer.fusion_probe import enable_fusion
from flash.trainer.interface import TrainSequence
from flash.trainer.learner import Learner
from flash.trainer.logprobs import TokenScorer
from flash.trainer.micro_batches import lay_out
from flash.trainer.packing_probe import enable_packing
from flash.trainer.passes import split
from flash.trainer.ranks import Ranks
from tests import tiny
from tests.rounding import small_update_kept

CPU = torch.device("cpu")


def adapted(folder, temperature=1.0, targets="all-linear"):
    """With an adapter that is no longer zero, so that both of its halves get a gradient."""
    spec = resolve_adapter(build_skeleton(folder, False), LoraConfig(rank=4, targets=targets))
    model = AdaptedModel(load_base(folder, torch.float32, False), spec, 0, "tiny")
    model.assign({name: torch.randn_like(weight) / 20 for name, weight in model.weights.items()})
    return model, TokenScorer(model, tiny.VOCAB, temperature)


def groups(shapes, seed=0):
    """For each prompt length, completions of the given lengths."""
    random, sequences = np.random.RandomState(seed), []
    for prompt_length, lengths in shapes:
        prompt = random.randint(tiny.VOCAB, size=prompt_length)
        for length in lengths:
            tokens = np.concatenate([prompt, random.randint(tiny.VOCAB, size=length)])
            trained = np.arange(prompt_length, len(tokens))
            sequences.append(TrainSequence(tokens, trained, random.randn()))
    return sequences


def outcome(model, scorer, packing):
    batch = lay_out(groups([(9, [3, 12, 1]), (1, [2, 2]), (4, [7])]), packing, CPU)
    scores = scorer.score(batch)
    (scores.logprobs_T * batch.weights_T).sum().backward()
    gradient = torch.cat([weight.grad.flatten() for weight in model.weights.values()])
    model.module.zero_grad()
    return scores.logprobs_T.detach(), scores.raw_logprobs_T, gradient


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("rounds_first", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma2", "gpt2"])
def test_shared_prompts_and_the_fused_adapter_keep_the_gradient(tmp_path, family, rounds_first):
    model, scorer = adapted(tiny.save_model(tmp_path, family, attention_bias=True))
    expected = outcome(model, scorer, packing=False)

    assert enable_packing(model, scorer, tiny.VOCAB) is None
    assert enable_fusion(model, scorer, tiny.VOCAB, True, rounds_first=rounds_first) is None

    assert_same(outcome(model, scorer, packing=True), expected)


@pytest.mark.parametrize("rounds_first", [None, False, True])
@pytest.mark.parametrize("is_warm", [False, True])
def test_the_starting_policy_comes_back_to_the_last_bit(tmp_path, is_warm, rounds_first):
    folder = tiny.save_model(tmp_path, attention_bias=True)
    spec = resolve_adapter(build_skeleton(folder, False), LoraConfig(rank=4))
    model = AdaptedModel(load_base(folder, torch.bfloat16, False), spec, 0, "tiny")
    scorer, batch = TokenScorer(model, tiny.VOCAB, 1.0), lay_out(groups([(9, [3])]), False, CPU)
    if rounds_first is not None:
        layers.fuse(model.module, False, rounds_first)

    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}

    def scores(moves=False):
        if moves:
            model.assign({name: torch.randn_like(w) / 20 for name, w in model.weights.items()})
        with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            return scorer.score(batch).logprobs_T.tolist(), counter.get_total_flops()

    scores()
    (start, work), reference = scores(is_warm), model.as_now()
    moved = scores(True)
    with reference():
        again, its_work = scores()

    assert again == start != moved[0] and scores() == moved
    assert its_work == work if is_warm else its_work < work


def check_kernels(folder):
    windowed = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    # The family, its changes, the adapted layers, how it runs, and the modules that are replaced.
    cases = [
        ("llama", {"mlp_bias": True}, "all-linear", {"padded"}, 23),
        ("llama", {"sliding_window": 5}, ["v_proj", "up_proj"], {"rounds first"}, 13),
        ("qwen3", {"head_dim": 64}, "all-linear", {"cold", "checkpointed"}, 27),
        ("qwen2", windowed, ["q_proj", "v_proj", "down_proj"], set(), 15),
        ("mistral", {"sliding_window": 5}, ["o_proj"], set(), 11),
        ("gemma2", {}, "all-linear", {"own attention"}, 16),
        ("qwen3_5_text", {}, "all-linear", {"own attention"}, 26),
    ]
    for number, (family, changes, targets, how, replaced) in enumerate(cases):
        sizes = {"num_hidden_layers": 2, "hidden_size": 40, "head_dim": 12, **changes}
        saved = tiny.save_model(Path(folder, str(number)), family, **sizes)
        model, scorer = adapted(saved, 0.7 if "cold" in how else 1.0, targets)
        for weight in model.module.parameters():
            if weight.dim() == 1:
                weight.data += torch.randn_like(weight) / 4
        expected, packing, called = outcome(model, scorer, False), "padded" not in how, set()
        assert not packing or enable_packing(model, scorer, tiny.VOCAB) is None
        assert len(layers.fuse(model.module, True, "rounds first" in how)) == replaced
        if "checkpointed" in how:
            model.module.gradient_checkpointing_enable(recompute.OPTIONS)
            model.set_training(True)
        for name, module in model.module.named_modules():
            if name.endswith(("q_proj", "up_proj")):
                module.register_forward_hook(partial(note, called, name.rpartition(".")[2]))
        scorer.is_fused = True

        assert_same(outcome(model, scorer, packing), expected)
        assert ("q_proj" in called) == bool(how & {"padded", "own attention"}), family
        assert ("up_proj" in called) == (family == "gemma2")
    shapes = [(70, [3, 130, 1, 60]), (1, [2, 2]), (4, [7]), (20, [40, 64])]
    assert max(attention_errors(shapes, 2, 1, 64, CPU, torch.float32)) < 1e-5


def attention_errors(shapes, heads, key_heads, size, device, dtype):
    """Of the fused attention's result and slopes, against separate sequences in fp32."""
    from flash.models.fused.attention import Attention

    packing = lay_out(groups(shapes), True, device).packing
    drawn = torch.randn(packing.boundaries[-1], 2 * (heads + key_heads), size, device=device)
    *inputs, slope = drawn.to(dtype).split([heads, key_heads, key_heads, heads], 1)

    def results(attend, dtype):
        own = [one.to(dtype, copy=True).requires_grad_() for one in inputs]
        out = attend(*own)
        return out.detach(), *torch.autograd.grad(out, own, slope.to(dtype))

    found = results(lambda *own: Attention.apply(*own, packing.spans, 0.2), dtype)
    expected = results(lambda *own: packing.attend(*own, 0.2, None), torch.float32)
    return [float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]


def note(called, name, *_):
    called.add(name)


@pytest.mark.skipif(not find_spec("triton"), reason="Triton runs on Linux")
def test_the_kernels_keep_the_gradient_in_tritons_interpreter(tmp_path):
    code = (
        "import sys; from tests.trainer.test_fast_paths import check_kernels; "
        "check_kernels(sys.argv[1])"
    )
    subprocess.run(
        [sys.executable, "-c", code, tmp_path],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        check=True,
    )


@pytest.mark.parametrize(
    ("family", "changes", "fusable"),
    [
        ("llama", {}, True),
        ("qwen3", {}, True),
        ("llama", {"hidden_act": "gelu"}, False),
        ("gemma2", {}, False),
        ("gpt2", {}, False),
    ],
)
def test_only_layers_that_compute_as_llamas_do_count_as_fusable(tmp_path, family, changes, fusable):
    skeleton = build_skeleton(tiny.save_model(tmp_path, family, **changes), False)
    assert read_shape(skeleton, family).fusable == fusable


@pytest.mark.parametrize("fault", ["no gradient", "an error"])
def test_a_faulty_fused_layer_is_caught_and_undone(tiny_model, monkeypatch, fault):
    model, scorer = adapted(tiny_model)
    expected, sound = outcome(model, scorer, packing=False), layers.lora_forward

    def faulty(layer, inputs, rounds_first):
        if fault == "an error":
            raise OSError("no C compiler")
        outputs = sound(layer, inputs, rounds_first)
        return outputs.detach() + 0 * outputs

    monkeypatch.setattr(layers, "lora_forward", faulty)
    problem = enable_fusion(model, scorer, tiny.VOCAB, packing=False)

    assert ("cosine of 0.00" if fault == "no gradient" else "no C compiler") in problem
    assert_same(outcome(model, scorer, packing=False), expected)


def test_without_triton_only_the_adapter_is_fused(tiny_model, monkeypatch):
    model, scorer = adapted(tiny_model)
    expected = outcome(model, scorer, packing=False)
    # As on a GPU, the first attempt asks for the kernels.
    kernels = iter([True, False])
    monkeypatch.setattr(
        "flash.trainer.fusion_probe.fuse",
        lambda module, _, rounds_first: layers.fuse(module, next(kernels), rounds_first),
    )
    monkeypatch.setitem(sys.modules, "flash.models.fused.kernel_forwards", None)

    problem = enable_fusion(model, scorer, tiny.VOCAB, packing=False)

    assert "import" in problem and not scorer.is_fused
    assert all("forward" in vars(m) for m in model.module.modules() if hasattr(m, "lora_B"))
    assert_same(outcome(model, scorer, packing=False), expected)


def test_a_run_judges_its_fused_layers_on_prose(make_job):
    job, seen = make_job("engine.packing=false", "engine.fused_layers=true"), []
    model, _ = adapted(job.model_folder)
    embedding = model.module.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, given: seen.extend(given[0].tolist()))

    Learner(job, model, torch.optim.SGD(model.weights.values(), 1.0), Ranks())

    texts = [load_chat(job.model_folder, job.config).decode(row) for row in seen]
    assert len(texts) == 2 * len(PROSE)
    assert all(text and any(one.startswith(text) for one in PROSE) for text in texts)


@pytest.mark.parametrize("bias", [False, True])
def test_a_small_update_counts_in_full_or_as_much_as_peft_counts_it(bias):
    by_peft = small_update_kept(lambda layer, inputs: layer(inputs), bias=bias)
    rounding_first = small_update_kept(partial(layers.lora_forward, rounds_first=True), bias=bias)

    assert small_update_kept(layers.lora_forward, bias=bias) == pytest.approx(1, abs=0.05)
    assert by_peft < 0.5 and rounding_first == pytest.approx(by_peft, abs=0.02)


@pytest.mark.parametrize(
    ("algorithm", "settings", "probe_fails", "rounds_first"),
    [
        ("grpo", [], False, False),
        ("grpo", [], True, False),
        ("grpo", ["engine.merge_adapter=false"], False, True),
        ("grpo", ["engine.single_process=false", "engine.in_process_engine=false"], False, True),
        ("sft", [], False, False),
    ],
)
def test_the_trainer_rounds_as_its_sampler_does(
    make_job, monkeypatch, algorithm, settings, probe_fails, rounds_first
):
    job = make_job("worker.gpu=h100", *settings, algorithm=algorithm)
    model, _ = adapted(job.model_folder)
    if probe_fails:
        monkeypatch.setattr("flash.trainer.fusion_probe.LEAST_COSINE", 2)

    Learner(job, model, torch.optim.SGD(model.weights.values(), 1.0), Ranks())

    layer = next(module for module in model.module.modules() if hasattr(module, "lora_B"))
    assert job.plan.backend == "verl"
    assert (small_update_kept(layer.forward.__func__) < 0.5) == rounds_first


@given(
    st.lists(
        st.tuples(st.integers(1, 60), st.lists(st.integers(1, 40), min_size=1, max_size=9)),
        min_size=1,
        max_size=6,
    ),
    st.integers(100, 600),
    st.integers(1, 3),
)
def test_packs_hold_each_sequence_once_and_within_the_budget(shapes, budget, ranks):
    sequences = groups(shapes)
    packs = split(sequences, budget, True, ranks)

    assert sorted(id(s) for pack in packs for s in pack) == sorted(map(id, sequences))
    for pack in packs:
        batch = lay_out(pack, True, CPU)
        tokens, whole = batch.tokens_RW[0], np.concatenate([s.tokens for s in pack])
        seen = tokens if batch.packing.seen is None else tokens[batch.packing.seen]
        assert seen.tolist() == whole.tolist()
        assert len(tokens) + (len(whole) - len(tokens)) * SHARED_PROMPT_COST <= budget


def test_a_groups_prompt_is_computed_once():
    (pack,) = split(groups([(50, [4, 5, 6]), (30, [1, 2])]), 512, True)
    assert lay_out(pack, True, CPU).tokens_RW.numel() == 50 + 15 + 30 + 3


@pytest.mark.parametrize("weight", [0.5, -0.75])
def test_a_change_far_below_a_bfloat16_step_survives_rounding_on_average(weight):
    random, change = torch.Generator().manual_seed(0), 1e-4
    unchanged = round_at_random(torch.full((1000,), weight), random)
    changed = round_at_random(torch.full((400_000,), weight + change), random)

    assert (unchanged == weight).all()
    assert torch.tensor(weight + change).bfloat16() == weight
    assert float(changed.double().mean()) - weight == pytest.approx(change, rel=0.05)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_merged_weights_are_pefts_and_leave_the_base_alone(tmp_path, family):
    folder = tiny.save_model(tmp_path / "model", family)
    model, _ = adapted(folder)
    model.save(tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(
        load_base(folder, torch.float32, False), tmp_path / "adapter"
    )
    expected, merger = theirs.merge_and_unload().state_dict(), Merger(model.module, 0)

    for name, weight in [*merger.weights(), *merger.weights()]:
        assert torch.allclose(weight.float(), expected[name], rtol=2**-7, atol=1e-7)
    assert len(dict(merger.weights())) == len(model.weights) // 2

    next(iter(model.weights.values())).data[0, 0] = float("nan")
    with pytest.raises(RunError, match="not finite"):
        merger.weights()


@pytest.mark.parametrize("withheld", [None, "v_proj", "_proj"])
def test_an_engine_that_keeps_an_old_weight_is_caught_however_it_stores_them(tiny_model, withheld):
    model, _ = adapted(tiny_model)
    held = load_base(tiny_model, torch.bfloat16, False).state_dict()

    def load(weights):
        held.update({n: w for n, w in weights if not (withheld and withheld in n)})
        for layer in ("model.layers.0.", "model.layers.1."):
            stack = [held[f"{layer}self_attn.{part}_proj.weight"] for part in "qkvo"]
            yield f"renamed.{layer}stacked", torch.cat(stack)
            yield from ((n, w.T) for n, w in held.items() if n.startswith(f"{layer}mlp"))

    if withheld is None:
        Merger(model.module, 0).deliver(load)
        assert not held["model.layers.0.mlp.up_proj.weight"].equal(
            model.module.model.layers[0].mlp.up_proj.base_layer.weight.bfloat16()
        )
    else:
        with pytest.raises(RunError, match=f"did not take the adapter's .*{withheld}"):
            Merger(model.module, 0).deliver(load)
