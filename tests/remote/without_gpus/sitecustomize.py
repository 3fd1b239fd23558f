"""On a node's PYTHONPATH, this has Flash run tests.verl_on_cpu as its verl child."""

import sys

if "flash.cli.hosted" in sys.orig_argv:
    from contextlib import nullcontext

    from flash.backends import launch
    from flash.workers import local, planning

    python_module = launch.python_module
    launch.python_module = lambda name: python_module(
        name.replace("flash.backends.verl.child", "tests.verl_on_cpu")
    )
    local.standing_by = lambda _: nullcontext()
    planning.find_spec = lambda _: True
