"""Processes that are forked from one that has imported torch, which spares each some seconds."""

import gc
import os
import runpy
import signal
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

FORKING_PATH = os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).parents[2])])
"""With this as its PYTHONPATH, a detached or remote Flash forks its embedded backend."""


class Forked(subprocess.Popen):
    """Takes `python -m MODULE ...`, and runs the module where Popen would run the program."""

    def __init__(self, command, **options):
        words = list(map(str, command[command.index("-m") + 1 :]))
        run = partial(_run, words, dict(options.get("env") or os.environ))
        super().__init__(command, preexec_fn=run, restore_signals=False, **options)


def _run(words, variables):
    code = 1
    try:
        _start_afresh(variables)
        sys.argv = words
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        code = 0
    except SystemExit as ended:
        code = ended.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _start_afresh(variables):
    from flash.redact import environment_secrets

    # Not closed, since objects of the parent still hold these numbers. Popen returns after this.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for file in (int(path.name) for path in Path("/dev/fd").iterdir()):
        if file > 2 and file != nowhere:
            os.dup2(nowhere, file, inheritable=False)
    sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    os.environ.update(variables)
    environment_secrets.cache_clear()
    gc.freeze()
    gc.enable()
