"""The `worker` section."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from flash.config.fields import Float, Int, Section, Text, Texts
from flash.redact import holds_secret, is_secret_name

_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


class WorkerConfig(Section):
    """Where the run executes. See [workers](workers.md)."""

    backend: Literal["auto", "verl", "embedded"] = "auto"
    """`auto` is verl on an NVIDIA GPU, and the embedded backend elsewhere. On a remote worker it
    insists on a GPU."""
    gpu: Text | None = None
    """A card from `flash gpus` to plan for, ask for or rent. Unset or `auto`: the one that the
    worker has, or with SkyPilot the one on which the whole run should cost least."""
    gpus: Int = Field(1, ge=1, le=1024)
    """How many GPUs to use on each machine."""
    share_gpus: bool = False
    """Use cards that another Flash run on the machine has taken, instead of waiting for them."""
    kind: Literal["auto", "local", "ray", "skypilot"] = "auto"
    """This machine, a Ray cluster, or a rented one. `auto` is `ray` with an `address`, and else
    `local`."""
    storage: Text | None = None
    """Remote: an fsspec URL, such as `s3://bucket/runs`, or a folder that both sides have. The
    run's checkpoints and results are kept there. SkyPilot needs it."""
    requirements: Text | None = None
    """Remote: a pip requirements file to install. Unset: `requirements.txt` beside the
    environment's file, if there is one."""
    include: Texts = []
    """Remote: further files and folders to send."""
    exclude: Texts = []
    """Remote: patterns for names to leave out of the folders that are sent, such as `*.log`."""
    secrets: Texts = []
    """Remote: the names of environment variables to hand over in secret, such as `HF_TOKEN`."""
    env: dict[Text, Annotated[str, BeforeValidator(_as_text)]] = {}
    """Remote: environment variables to set, which are not secret."""
    python: Text | None = None
    """Remote: the Python that has Flash there. Unset: `python3`, or with SkyPilot the image's."""
    wait_minutes: Float = Field(20.0, gt=0, le=10_080)
    """Remote: how long to wait for machines, and to try again over a lost connection."""
    address: Text | None = None
    """Ray: the dashboard's URL, such as `http://localhost:8265`."""
    nodes: Int = Field(1, ge=1, le=1024)
    """Ray: how many machines to use, each with `gpus` GPUs."""
    cpus: Int | None = Field(None, ge=1)
    """Ray: CPUs to reserve on each machine. Unset: one for each GPU, or one in all."""
    shared_folder: Text | None = None
    """Ray: a folder that every node can write to, for the run to work in. Several nodes need it."""
    mounts: Texts = []
    """Ray: folders that the cluster has. Paths in them are not sent, and need not exist here."""
    image: Text | None = None
    """SkyPilot: the container image. Unset: the one published with this release."""
    infra: Text | None = None
    """SkyPilot: a cloud, or `cloud/region`. Unset: any that `sky check` finds."""
    spot: bool = False
    """SkyPilot: rent a machine that may be taken away. The run then resumes on another."""
    max_cost: Float | None = Field(None, gt=0)
    """SkyPilot: the most to spend on the machine, in US dollars. A resume counts afresh."""

    @property
    def place(self) -> str:
        return self.kind if self.kind != "auto" else "ray" if self.address else "local"

    @property
    def named_gpu(self) -> str | None:
        return None if self.gpu == "auto" else self.gpu

    def is_mounted(self, path: str) -> bool:
        place = Path(os.path.normpath(path))
        return self.place == "ray" and any(map(place.is_relative_to, self.mounts))

    def with_paths(self, absolute: Callable[[str, str], Path]) -> "WorkerConfig":
        """Whether they exist is asked only when they are sent."""
        paths: dict[str, Any] = {
            name: [str(absolute(f"worker.{name}", path)) for path in getattr(self, name)]
            for name in ("include", "mounts")
        }
        for name in ("requirements", "storage"):
            if (path := getattr(self, name)) and "://" not in path:
                paths[name] = str(absolute(f"worker.{name}", path))
        return self.model_copy(update=paths)


def worker_rules(worker: WorkerConfig) -> list[tuple[bool, str, str]]:
    """For each: whether it is broken, the key to point at, and what to say."""
    address, storage = worker.address or "", worker.storage or ""
    is_ray, is_rented = worker.place == "ray", worker.place == "skypilot"
    hidden = [n for n, value in worker.env.items() if is_secret_name(n) or holds_secret(value)]
    return [
        (
            is_ray and not re.match(r"https?://[^/]", address),
            "worker.address",
            "worker.address should be the URL of the cluster's dashboard, such as "
            "http://localhost:8265.",
        ),
        (
            holds_secret(address),
            "worker.address",
            "worker.address holds a secret. Remove it, and put Ray's token in RAY_AUTH_TOKEN.",
        ),
        (
            holds_secret(storage),
            "worker.storage",
            "worker.storage holds a secret. Put it in an environment variable, and name that in "
            "worker.secrets.",
        ),
        (
            is_rented and "://" not in storage,
            "worker.storage",
            "a rented machine's disk goes with it. Set worker.storage to a place for its "
            "checkpoints and results, such as s3://bucket/runs.",
        ),
        (
            worker.nodes > 1 and (is_rented or worker.backend == "embedded"),
            "worker.nodes",
            "several nodes need verl on a Ray cluster. Set worker.nodes=1.",
        ),
        (
            is_ray and worker.nodes > 1 and not worker.shared_folder,
            "worker.nodes",
            "several nodes need one run directory. Set worker.shared_folder to a folder that all "
            "of them have, such as an NFS mount or a ReadWriteMany volume.",
        ),
        (
            not Path(worker.shared_folder or "/").is_absolute(),
            "worker.shared_folder",
            "worker.shared_folder is a folder on the cluster, so write its whole path.",
        ),
        (
            not all(map(_VARIABLE.fullmatch, worker.secrets)),
            "worker.secrets",
            "worker.secrets takes the names of environment variables, never their values.",
        ),
        (
            not all(map(_VARIABLE.fullmatch, worker.env)),
            "worker.env",
            "worker.env takes the names of environment variables: letters, digits and '_'.",
        ),
        (
            bool(hidden),
            "worker.env",
            f"{', '.join(hidden)} looks secret, and worker.env is written down. Set it in your "
            "shell, and name it in worker.secrets.",
        ),
    ]
