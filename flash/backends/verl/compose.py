"""Composes overrides with verl's own YAML files. That takes Hydra alone, and no import of verl."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import hydra
from omegaconf import DictConfig

from flash.config.algorithms import algorithm_spec


def verl_config_folder() -> Path | None:
    spec = find_spec("verl")
    return Path(spec.origin).parent / "trainer" / "config" if spec and spec.origin else None


def config_name(algorithm: str) -> str:
    return "ppo_trainer" if algorithm_spec(algorithm).generates else "sft_trainer_engine"


def compose(algorithm: str, overrides: Sequence[str]) -> DictConfig:
    with hydra.initialize_config_dir(str(verl_config_folder()), version_base=None):
        return hydra.compose(config_name(algorithm), list(overrides))
