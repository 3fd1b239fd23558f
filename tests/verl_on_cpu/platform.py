"""A CPU platform for verl, which ships none."""

from functools import partial
from unittest.mock import MagicMock

from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class Cpu(PlatformCUDA):
    device_name = "cpu"
    device_module = MagicMock(**{"is_available.return_value": False})
    device_module.get_device_name.return_value = "CPU"

    def set_allocator_settings(self, settings):
        pass


def install():
    from verl.utils import distributed

    set_platform(Cpu())
    start = partial(distributed.initialize_global_process_group_ray, backend="gloo")
    distributed.initialize_global_process_group_ray = start
    distributed.initialize_global_process_group = start
    distributed.set_numa_affinity = lambda: None


install()
