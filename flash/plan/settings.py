"""What the planner answers."""

from dataclasses import dataclass, fields
from typing import Any, Generic, Literal, TypeVar

from flash.config.schema import EngineConfig
from flash.hardware.gpus import Gpu
from flash.plan.specs import EngineSpec, TrainerSpec

T = TypeVar("T", covariant=True)
Spec = TypeVar("Spec", TrainerSpec, EngineSpec)
UPDATE_SETTINGS = {field.name for field in fields(TrainerSpec)}
_HARDWARE_RULES = {"enforce_eager", "vision_attention_backend", "agent_loop_workers"}


@dataclass(frozen=True)
class Setting(Generic[T]):
    value: T
    reason: str


@dataclass(frozen=True)
class Memory:
    """Estimates for one device, in bytes."""

    capacity: int
    budget: int
    """The capacity, less a safety margin and what other processes hold."""
    generation: int
    update: int
    parts: dict[str, int]

    @property
    def peak(self) -> int:
        return max(self.generation, self.update)

    def as_json(self) -> dict[str, Any]:
        totals = ("capacity", "budget", "peak", "generation", "update")
        return {f"{name}_bytes": getattr(self, name) for name in totals} | {"parts": self.parts}


@dataclass(frozen=True)
class HostMemory:
    """Estimates for one node, in bytes."""

    capacity: int | None
    """None for a machine elsewhere."""
    peak: int
    parts: dict[str, int]

    @property
    def fits(self) -> bool:
        return self.capacity is None or self.peak <= self.capacity

    def as_json(self) -> dict[str, Any]:
        return {"capacity_bytes": self.capacity, "peak_bytes": self.peak, "parts": self.parts}


@dataclass(frozen=True)
class Plan:
    backend: Literal["verl", "embedded"]
    gpu: Gpu | None
    gpus: int
    settings: dict[str, Setting[Any]]
    memory: Memory
    images_per_prompt: int = 0
    """The most that the engine must take."""
    host_memory: HostMemory | None = None
    """On verl."""

    def __getitem__(self, name: str) -> Any:
        return self.settings[name].value

    @property
    def trainer(self) -> TrainerSpec:
        return self._spec(TrainerSpec)

    @property
    def engine(self) -> EngineSpec:
        return self._spec(EngineSpec)

    def _spec(self, kind: type[Spec]) -> Spec:
        return kind(**{f.name: self[f.name] for f in fields(kind) if f.name in self.settings})

    def as_json(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "gpu": self.gpu.name if self.gpu else None,
            "gpus": self.gpus,
            "settings": {name: vars(setting) for name, setting in self.settings.items()},
            "memory": self.memory.as_json(),
            "host_memory": self.host_memory.as_json() if self.host_memory else None,
        }


def relevant_pins(pins: EngineConfig, generates: bool) -> EngineConfig:
    """Pins on the engine must not steer or refuse a run that has none."""
    return pins if generates else EngineConfig(**pins.model_dump(include=UPDATE_SETTINGS))


def finished(
    settings: dict[str, Setting[Any]], pins: EngineConfig, generates: bool
) -> dict[str, Setting[Any]]:
    """The settings that apply, with pins in place of derived values."""
    return {
        name: _pinned(name, getattr(pins, name), setting)
        for name, setting in settings.items()
        if generates or name in UPDATE_SETTINGS
    }


def _pinned(name: str, pin: Any, derived: Setting[Any]) -> Setting[Any]:
    if pin is None:
        return derived
    overruled = (
        f", against the rule: {derived.reason}"
        if name in _HARDWARE_RULES and pin != derived.value
        else ""
    )
    return Setting(pin, f"pinned by engine.{name}{overruled}")
