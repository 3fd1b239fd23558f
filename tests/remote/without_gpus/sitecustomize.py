"""On a node's PYTHONPATH, this has Flash run tests.verl_on_cpu as its verl child."""

import sys

if "flash.cli.hosted" in sys.orig_argv:
    from contextlib import nullcontext

    from flash.launch import local, planning
    from flash.supervision import commands as launch

    python_module = launch.python_module
    launch.python_module = lambda name: python_module(
        name.replace("flash.backends.verl.child", "tests.verl_on_cpu")
    )
    local.standing_by = lambda _: nullcontext()
    planning.find_spec = lambda _: True
