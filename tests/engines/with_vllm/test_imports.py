import pkgutil
from importlib import import_module

import pytest

from tests.test_released_names import test_every_released_name_imports  # noqa: F401


@pytest.mark.parametrize(
    "package", ["flash.engines.vllm", "flash.backends.verl.child", "tests.gpu"]
)
def test_what_otherwise_runs_only_on_a_gpu_imports(package):
    modules = pkgutil.iter_modules(import_module(package).__path__, f"{package}.")

    assert [import_module(module.name) for module in modules]
