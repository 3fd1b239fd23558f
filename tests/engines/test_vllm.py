"""Runs with_vllm/ against the pinned vLLM, which no other test can import."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from flash.backends.environment import verl_environment

ROOT = Path(__file__).parents[2]
VLLM = ROOT / ".venv/vllm"


@pytest.mark.timeout(600)
@pytest.mark.skipif(not VLLM.exists(), reason="On Linux, 'make test' installs vLLM in .venv/vllm")
def test_flash_works_with_the_pinned_vllm(tmp_path):
    environment = verl_environment() | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(VLLM)]),
        "TRITON_INTERPRET": "1",
        "VERL_USE_EXTERNAL_MODULES": "tests.verl_on_cpu.platform",
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
    }
    options = [
        "--tb=short",
        "--show-capture=no",
        "--disable-warnings",
        f"--basetemp={tmp_path}/run",
    ]
    command = [sys.executable, "-m", "pytest", *options, "tests/engines/with_vllm"]

    assert subprocess.run(command, cwd=ROOT, env=os.environ | environment).returncode == 0
