"""The user's own Hydra strings: checked, read back into the config, and applied last."""

from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from flash.backends.verl.compose import compose, config_name, verl_config_folder
from flash.backends.verl.hydra_strings import build_overrides, leaves
from flash.backends.verl.mirrors import ACTOR, ROLLOUT, VLLM, mirrors_of
from flash.config.load import LoadedConfig
from flash.errors import first_line, suggest

_OPTIMIZERS = ("optim", f"{ACTOR}.optim")
# These take keys of any name, which the library they go to checks.
_OPEN_SECTIONS = (
    f"{VLLM}.",
    "ray_kwargs.ray_init.",
    *(f"{optim}.override_optimizer_config." for optim in _OPTIMIZERS),
)
_PASSED_ON = {
    "actor_rollout_ref.nccl_timeout",
    *(f"{o}.{name}" for o in _OPTIMIZERS for name in ("betas", "optimizer", "optimizer_impl")),
    *(
        f"{ROLLOUT}.{name}"
        for name in (
            "cudagraph_capture_sizes",
            "disable_log_stats",
            "enable_chunked_prefill",
            "max_num_batched_tokens",
            "scheduling_policy",
        )
    ),
}
_PLANNED_IN_VLLM = {
    *("max_num_seqs", "max_model_len", "gpu_memory_utilization", "tensor_parallel_size"),
    *("enforce_eager", "enable_prefix_caching", "enable_sleep_mode"),
}
# Flash's loop does as this says, though verl is not told.
_IMPLIED = {"algorithm.adv_estimator": "grpo"}
_ABSENT = object()


@dataclass(frozen=True)
class _Raw:
    text: str
    key: str
    value: Any


class RawOverrides:
    def __init__(self, loaded: LoadedConfig) -> None:
        self._loaded, self._mirrors = loaded, mirrors_of(loaded.algorithm)
        self._raws = [self._parse(text) for text in loaded.config.verl_overrides]
        self.warnings: list[str] = []

    def mirrored_config(self) -> LoadedConfig:
        values = {
            self._mirrors[raw.key].flash_key: self._mirrors[raw.key].to_flash(raw.value)
            for raw in self._raws
            if raw.key in self._mirrors
        }
        return self._loaded.with_values(values, "verl_overrides") if values else self._loaded

    def after(self, settings: dict[str, Any]) -> list[str]:
        """Flash's overrides, and then the user's."""
        if not self._raws:
            return build_overrides(settings)
        ours = _IMPLIED | {key: value for key, value, _ in leaves(settings)}
        # Hydra refuses to add a key twice.
        added = {f"+{raw.key}" for raw in self._raws if raw.text.startswith("+")}
        first = [text for text in build_overrides(settings) if text.split("=")[0] not in added]
        if verl_config_folder() is None:
            self.warnings.append("verl is not installed here, so verl_overrides went unchecked.")
        else:
            self._check_against_verl(first, ours)
        for raw in self._raws:
            self._check_effect(raw, ours)
        return first + [raw.text for raw in self._raws]

    def _parse(self, text: str) -> _Raw:
        try:
            (parsed,) = OverridesParser.create().parse_overrides([text])
        except HydraException as error:
            problem = f"is not a Hydra override: {first_line(error)}. Write key=value."
            raise self._refuse(text, problem) from None
        if parsed.is_delete() or parsed.is_sweep_override() or isinstance(parsed.value(), dict):
            raise self._refuse(text, "should set one key to one value. Quote text with commas.")
        return _Raw(text, parsed.key_or_group, parsed.value())

    def _check_against_verl(self, first: list[str], ours: dict[str, Any]) -> None:
        algorithm = self._loaded.algorithm
        tree = compose(algorithm, first)
        known = ours | {key: value for key, value, _ in leaves(OmegaConf.to_container(tree))}
        for raw in self._raws:
            present = known.get(raw.key, _ABSENT)
            is_open = raw.key.startswith(_OPEN_SECTIONS) and raw.key.split(".")[0] in tree
            if present is _ABSENT and not is_open:
                advice = suggest(raw.key, known, f"See verl's {config_name(algorithm)}.yaml.")
                raise self._refuse(raw.text, f"sets a key that verl does not have. {advice}")
            if raw.key not in self._mirrors and not _is_same_kind(present, raw.value):
                raise self._refuse(raw.text, f"has the wrong type; verl's value is {present!r}.")
        try:
            composed: DictConfig = compose(algorithm, first + [raw.text for raw in self._raws])
            for raw in self._raws:
                OmegaConf.select(composed, raw.key)
        except (HydraException, OmegaConfBaseException) as error:
            problem = " ".join(str(error).splitlines()[:2])
            raise self._loaded.origins.refuse("verl_overrides", problem) from None

    def _check_effect(self, raw: _Raw, ours: dict[str, Any]) -> None:
        if raw.key.startswith(VLLM) and raw.key.rpartition(".")[2] in _PLANNED_IN_VLLM:
            raise self._refuse(raw.text, "would overrule the plan unseen. Pin it under 'engine'.")
        if raw.key in self._mirrors or raw.key in _PASSED_ON or raw.key.startswith(_OPEN_SECTIONS):
            return
        if raw.key not in ours:
            self.warnings.append(
                f"verl_overrides: '{raw.text}' has no effect, because Flash does that part of "
                "the work itself. docs/planning.md lists the keys that reach verl."
            )
        elif ours[raw.key] != raw.value:
            problem = f"contradicts the config, which makes it {ours[raw.key]!r}. Remove it."
            raise self._refuse(raw.text, problem)

    def _refuse(self, text: str, problem: str) -> Exception:
        return self._loaded.origins.refuse("verl_overrides", f"verl_overrides: '{text}' {problem}")


def _is_same_kind(present: Any, given: Any) -> bool:
    if not isinstance(present, bool | int | float | list) or given is None:
        return True
    if isinstance(given, str):
        return "${" in given
    return isinstance(present, list) == isinstance(given, list)
