"""A machine with a driver alone, and one with a CUDA toolkit. `make gpu-test` runs the first."""

import os
import sysconfig

import pytest

from flash.backends.verl.compose import compose
from flash.config.schema import EngineConfig
from flash.errors import InputError
from flash.hardware import toolkit
from flash.hardware.facts import Machine
from flash.hardware.gpus import CATALOGUE
from flash.plan.facts import Workload
from flash.plan.serving import plan_serving
from flash.plan.verl import plan_verl
from flash.supervision.commands import backend_launch
from tests.shapes import shape_and_adapter


def program(path, says=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{says}'\n")
    path.chmod(0o755)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """CUDA 13 and g++ on PATH, and ninja in a virtual environment that is not activated."""
    program(tmp_path / "bin/nvcc", "Cuda compilation tools, release 13.0, V13.0.88")
    program(tmp_path / "bin/c++")
    program(tmp_path / "venv/ninja")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path / "venv"))
    monkeypatch.setattr(toolkit, "find_spec", lambda name: name == "flashinfer")
    for name in ("CUDA_HOME", "CUDA_PATH", "CXX"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def test_a_toolkit_is_found_with_the_environments_own_ninja(machine, monkeypatch):
    assert toolkit.can_use_flashinfer()
    assert toolkit.path_with_scripts().split(os.pathsep) == [f"{machine}/bin", f"{machine}/venv"]
    program(machine / "cuda/bin/nvcc", "release 13.2,")
    (machine / "bin/nvcc").unlink()
    monkeypatch.setenv("CUDA_HOME", str(machine / "cuda"))
    assert toolkit.can_use_flashinfer()


@pytest.mark.parametrize("lack", ["CUDA_HOME", "old nvcc", "bin/c++", "venv/ninja"])
def test_flashinfer_is_left_out_unless_its_kernels_can_be_built(machine, monkeypatch, lack):
    if lack == "CUDA_HOME":
        monkeypatch.setenv("CUDA_HOME", str(machine / "removed"))
    elif lack == "old nvcc":
        program(machine / "bin/nvcc", "Cuda compilation tools, release 12.0, V12.0.140")
    else:
        (machine / lack).unlink()
    assert not toolkit.can_use_flashinfer()
    monkeypatch.setattr(toolkit, "find_spec", lambda name: True)  # They come ready built.
    assert toolkit.can_use_flashinfer()


def test_no_default_needs_nvcc(project, flash, monkeypatch):
    monkeypatch.delenv("VLLM_USE_FLASHINFER_SAMPLER", raising=False)
    launch = backend_launch("verl", "grpo", 1, 2, project)
    assert launch.environment["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
    for words in (["--gpu", "b200"], ["--gpu", "l4", "engine.kv_cache_dtype=fp8"]):
        overrides = flash("plan", "grpo", *words, "--json").json["overrides"]
        vllm = compose("grpo", overrides).actor_rollout_ref.rollout.engine_kwargs.vllm
        assert vllm.gdn_prefill_backend == "triton" and "attention_backend" not in vllm


@pytest.mark.parametrize("planner", [plan_verl, plan_serving])
def test_a_pin_to_flashinfer_is_refused_only_where_it_cannot_run(planner):
    shape, load = shape_and_adapter("small")[0], Workload(4, 4, 64, 64, 16, 1000)
    pins = EngineConfig(attention_backend="FLASHINFER")
    with_toolkit = planner(shape, load, Machine(CATALOGUE["h100"]), pins)
    assert with_toolkit["attention_backend"] == "FLASHINFER"
    with pytest.raises(InputError, match="nvcc"):
        planner(shape, load, Machine(CATALOGUE["h100"], has_flashinfer=False), pins)
