"""Has Flash import the embedded backend once, for itself and for the child that it forks."""

import sys

if {"flash.cli.hosted", "flash.cli.detached"} & set(sys.orig_argv):
    from importlib import import_module

    from flash.hardware.processes import ChildProcess
    from flash.supervision import standby
    from tests.forking import Forked

    class ForkedChild(ChildProcess, Forked):
        pass

    def fork(launch):
        import_module("flash.backends.embedded.backend")
        return ForkedChild(launch.command, launch.environment)

    standby._spawn = fork
