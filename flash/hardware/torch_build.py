"""What the installed torch was built for, read from its files, since importing it takes seconds."""

import mmap
import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_CUDA_VERSION = re.compile(r"^cuda\b.*= *['\"](\d+)\.", re.MULTILINE)
# The string that torch.cuda.get_arch_list() splits.
_ARCH_LIST = re.compile(rb"\0(sm_\d+[af]?(?: (?:sm|compute)_\d+[af]?)+)\0")


@dataclass(frozen=True)
class TorchBuild:
    cuda: int | None
    """CUDA's major version. None in a build without CUDA."""
    archs: tuple[str, ...] = ()
    """Such as sm_90 and compute_120. Empty where they could not be read."""

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return not self.archs or any(_runs_on(arch, capability) for arch in self.archs)

    @property
    def capabilities(self) -> list[tuple[int, int]]:
        return sorted({_capability(arch) for arch in self.archs})


@cache
def installed_torch() -> TorchBuild | None:
    spec = find_spec("torch")
    return read_build(Path(spec.origin).parent) if spec and spec.origin else None


def read_build(package: Path) -> TorchBuild:
    cuda = _CUDA_VERSION.search((package / "version.py").read_text())
    library = package / "lib" / "libtorch_python.so"
    if cuda is None or not library.is_file():
        return TorchBuild(int(cuda[1]) if cuda else None)
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        found = _ARCH_LIST.search(data)
        return TorchBuild(int(cuda[1]), tuple(found[1].decode().split()) if found else ())


def _runs_on(arch: str, capability: tuple[int, int]) -> bool:
    """A binary runs on later cards of its own generation, and PTX on all later cards."""
    built = _capability(arch)
    if arch.endswith("a"):
        return capability == built
    return capability >= built and (arch.startswith("compute") or capability[0] == built[0])


def _capability(arch: str) -> tuple[int, int]:
    return divmod(int(arch.partition("_")[2].rstrip("af")), 10)
