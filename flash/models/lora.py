"""Decides which layers the adapter covers, and checks an earlier adapter against the model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.pytorch_utils import Conv1D

from flash.config.schema import LoraConfig
from flash.errors import KeyRefused, first_line, suggest
from flash.models.adapter_spec import CONFIG_FILE, WEIGHTS_FILE, AdapterSpec
from flash.models.shape import language_part

_ROUTERS = {"gate", "router", "shared_expert_gate"}
# vLLM would serve such adapters differently from how they train, or not at all.
_UNSUPPORTED = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters")
_LEAVE_THE_BASE_ALONE = (True, False, "gaussian", "eva", "orthogonal")


def resolve_adapter(skeleton: Any, config: LoraConfig, resumed: Sequence[str] = ()) -> AdapterSpec:
    """`resumed` are the targets of a run that goes on, which all-linear must still cover."""
    layers = _adaptable_layers(skeleton)
    failing = {name: why for name in layers if (why := why_vllm_fails(skeleton, name))}
    named = [*config.targets, *resumed]
    left_out = {name for name in failing if not any(_ends_with(name, end) for end in named)}
    chosen, rank, alpha = _choose(layers, config.targets) - left_out, config.rank, config.alpha
    if config.init_from:
        earlier, rank, alpha = _read_earlier(Path(config.init_from), layers)
        conflicts = {"rank": rank != config.rank, "alpha": alpha != config.alpha}
        for key, differs in (conflicts | {"targets": earlier - left_out != chosen}).items():
            if differs and key in config.model_fields_set:
                raise KeyRefused(
                    f"lora.{key}",
                    f"lora.{key} differs from that of the adapter in lora.init_from (rank {rank}, "
                    f"alpha {alpha}). Remove lora.{key}.",
                )
        chosen = earlier
    parameters = rank * sum(sum(layers[name]) for name in chosen)
    problems = (
        f"vLLM cannot apply an adapter to {name.rpartition('.')[2]}: {failing[name]}."
        for name in sorted(chosen & failing.keys())
    )
    targets, problem = _endings(skeleton, chosen), next(problems, None)
    return AdapterSpec(rank, alpha, targets, parameters, config.init_from, vllm_problem=problem)


def why_vllm_fails(skeleton: Any, name: str) -> str | None:
    """For a layer whose adapter the pinned vLLM refuses, or loads and then applies wrongly. These
    are right once merged, since vLLM then loads them as it does the base's weights."""
    parent, _, layer = name.rpartition(".")
    family = skeleton.config.get_text_config().model_type
    if layer == "kv_b_proj":
        return "it decodes with a copy of the base's weights"
    if layer == "gate_up_proj" and family in ("glm", "glm4"):
        return "it takes an adapter only for each half"
    if layer in ("q_proj", "k_proj") and family == "llama4_text":
        return "it reorders the base's rows, but not the adapter's"
    if layer == "k_proj" and getattr(skeleton.get_submodule(parent), "v_proj", False) is None:
        return "this layer also makes the values, which vLLM leaves unadapted"
    return None


def _adaptable_layers(skeleton: Any) -> dict[str, tuple[int, int]]:
    """The language model's linear layers, with their input and output sizes."""
    inside = set(language_part(skeleton).modules())
    inside.discard(skeleton.get_output_embeddings())
    layers = {}
    for name, module in skeleton.named_modules():
        if hasattr(module, "A_log") and "Delta" not in type(module).__name__:
            # A Mamba layer's kernel reads this weight directly, past any adapter.
            inside.discard(getattr(module, "out_proj", None))
        if module not in inside or _ROUTERS & set(name.split(".")) or ".experts." in name:
            continue
        if isinstance(module, nn.Linear):
            layers[name] = (module.in_features, module.out_features)
        elif isinstance(module, Conv1D):
            layers[name] = (module.nx, module.nf)
    return layers


def _choose(layers: dict[str, tuple[int, int]], targets: list[str]) -> set[str]:
    chosen: set[str] = set()
    for target in targets:
        found = {name for name in layers if target == "all-linear" or _ends_with(name, target)}
        if not found:
            known = sorted({name.rpartition(".")[2] for name in layers})
            advice = suggest(target, ["all-linear", *known])
            raise KeyRefused(
                "lora.targets",
                f"'{target}' is not a layer that Flash can adapt. This model has: "
                f"{', '.join(known)}. {advice}".strip(),
            )
        chosen |= found
    return chosen


def _endings(skeleton: Any, chosen: set[str]) -> list[str]:
    """The shortest name endings that match the chosen layers and nothing else."""
    taken = set()
    for name, _ in skeleton.named_modules():
        if name not in chosen:
            taken.update(_suffixes(name))
        if name.endswith(".experts"):
            # peft takes these bare names to mean the fused experts too.
            taken.update(("gate_proj", "up_proj", "down_proj"))
    return sorted({next(end for end in _suffixes(name) if end not in taken) for name in chosen})


def _suffixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _read_earlier(folder: Path, layers: dict[str, tuple[int, int]]) -> tuple[set[str], int, int]:
    def refuse(problem: str) -> KeyRefused:
        return KeyRefused("lora.init_from", f"the adapter in {folder} {problem}")

    try:
        saved = json.loads((folder / CONFIG_FILE).read_bytes())
        rank, alpha = int(saved["r"]), saved["lora_alpha"]
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise refuse(f"is not a readable LoRA adapter: {first_line(error)}") from None
    unsupported = [key for key in _UNSUPPORTED if saved.get(key)]
    if saved.get("init_lora_weights", True) not in _LEAVE_THE_BASE_ALONE:
        unsupported.append(
            f"the initialisation {saved['init_lora_weights']}, which alters the base"
        )
    if unsupported or alpha != int(alpha) or rank > 512:
        feature = unsupported[0] if unsupported else "a fractional alpha or a rank over 512"
        raise refuse(f"uses {feature}. Flash continues plain LoRA adapters only.")
    expected = {}
    for name, (inputs, outputs) in layers.items():
        if f"base_model.model.{name}.lora_A.weight" in shapes:
            expected[f"base_model.model.{name}.lora_A.weight"] = (rank, inputs)
            expected[f"base_model.model.{name}.lora_B.weight"] = (outputs, rank)
    if not shapes or shapes != expected:
        odd = min(set(shapes.items()) ^ set(expected.items()), default=("any weight",))[0]
        raise refuse(f"does not fit this model, at {odd}. Use the model it was trained on.")
    names = {key.removeprefix("base_model.model.").rsplit(".", 2)[0] for key in shapes}
    return names, rank, int(alpha)
