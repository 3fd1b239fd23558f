import os
from pathlib import Path

import pytest

from benchmarks.workloads import SMALL_MODEL, Bench


def pytest_addoption(parser):
    parser.addoption("--gsm8k", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.addoption("--small-model", default=SMALL_MODEL)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["FLASH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def bench(request, tmp_path_factory):
    option = request.config.getoption
    return Bench(option("gsm8k").absolute(), option("small_model"), tmp_path_factory.mktemp("gpu"))
