"""What a run asks of a Ray cluster, and whether its nodes have that."""

from collections.abc import Iterable
from dataclasses import dataclass

from flash.config.worker import WorkerConfig
from flash.errors import count
from flash.hardware.gpus import Gpu, find_gpu, lookup_gpu

Resources = dict[str, float]
_CARD = "accelerator_type:"
# Ray does not tell these from their siblings. Flash does, once it is on the node.
_FAMILIES = {"a100-40gb": "a100", "h100nvl": "h100"}


@dataclass(frozen=True)
class Needs:
    nodes: int
    gpus: int
    cpus: int
    card: str | None
    """The resource by which Ray knows the kind of GPU."""

    @classmethod
    def of(cls, worker: WorkerConfig, nodes: list[Resources]) -> "Needs":
        gpus = 0 if worker.backend == "embedded" else worker.gpus
        cpus = max(worker.cpus or 1, gpus)
        if worker.named_gpu is None:
            return cls(worker.nodes, gpus, cpus, None)
        family = _family(find_gpu(worker.named_gpu))
        known = (name for name, gpu in _cards(nodes) if _family(gpu) == family)
        return cls(worker.nodes, gpus, cpus, next(known, _CARD + family.upper()))

    def bundles(self) -> list[Resources]:
        """One node's. On several nodes verl places a worker in each, so each holds one GPU."""
        parts = self.gpus if self.nodes > 1 else 1
        bundle = {"CPU": self.cpus // parts, "GPU": self.gpus // parts, self.card: 0.001}
        return [{name: size for name, size in bundle.items() if name and size}] * parts

    def are_met_by(self, nodes: list[Resources]) -> bool:
        return sum(map(self._room_on, nodes)) >= self.nodes

    def __str__(self) -> str:
        resources: Resources = {"GPU": self.gpus, "CPU": self._all_cpus, self.card or "": 1}
        return f"{count(self.nodes, 'node')} with {describe(resources)}"

    @property
    def _all_cpus(self) -> int:
        """On several nodes, Ray places each engine's server only where a CPU is spare."""
        return self.cpus + (self.nodes > 1)

    def _room_on(self, node: Resources) -> int:
        if self.card and self.card not in node:
            return 0
        wanted = {"CPU": self._all_cpus, "GPU": self.gpus}
        return min(int(node.get(name, 0) // size) for name, size in wanted.items() if size)


def describe(node: Resources) -> str:
    card = next((name.removeprefix(_CARD) + " " for name in node if name.startswith(_CARD)), "")
    cpus, gpus = int(node.get("CPU", 0)), int(node.get("GPU", 0))
    return f"{count(gpus, f'{card}GPU')} and " * bool(gpus) + count(cpus, "CPU")


def largest_card(nodes: list[Resources]) -> Gpu | None:
    return max((gpu for _, gpu in _cards(nodes)), key=lambda gpu: gpu.memory_bytes, default=None)


def _cards(nodes: list[Resources]) -> Iterable[tuple[str, Gpu]]:
    for name in (name for node in nodes for name in node if name.startswith(_CARD)):
        model = name.removeprefix(_CARD)
        if gpu := lookup_gpu(model) or lookup_gpu(f"{model} Ada"):
            yield name, gpu


def _family(gpu: Gpu) -> str:
    return _FAMILIES.get(gpu.key, gpu.key)
