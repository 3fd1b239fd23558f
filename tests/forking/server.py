"""Starts Flash's own processes by forking a server that has already imported their libraries.

`install` puts this under subprocess.Popen. The result is a real child of the caller, with the
command line, variables, folder, files and session that were asked for. It holds none of a test's
patches, since the server is a fresh Python. A test of starting itself asks for `fresh_processes`.
"""

import ctypes
import fcntl
import gc
import os
import pickle
import resource
import runpy
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path


@dataclass(frozen=True)
class Kind:
    runs: tuple[str, ...]
    """What follows `python -m` in the commands that it takes."""
    imports: tuple[str, ...]
    reads: tuple[str, ...]
    """How the variables begin that those imports read. Other values need another server."""


PYTHONS = ("PYTHON", "LANG", "LC_", "TMPDIR")
TORCHS = (*PYTHONS, "HOME", "XDG_", "HF_", "OMP_", "CUDA_VISIBLE", "TRANSFORMERS_", "TRITON_I")
USERS_CODE = tuple(f"flash.environments.{n}" for n in ("subreaper", "reward", "episodes.host"))
LLAMA = ("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto")
KINDS = {
    "python": Kind(USERS_CODE, USERS_CODE, PYTHONS),
    "torch": Kind(
        (
            *("flash train", "flash.backends.embedded", "flash.evaluation.child"),
            *("flash.serving.child", "flash.hardware.device_probe", "flash.backends.shared"),
            *("flash.launch.warm.daemon", "flash.launch.warm.model_process"),
        ),
        (
            *("flash.backends.embedded.backend", "flash.training.loop", "flash.training.child"),
            *("flash.serving.torch_server", *LLAMA),
        ),
        TORCHS,
    ),
    "verl": Kind(
        ("flash.backends.verl.child", "tests.verl_on_cpu", "torch.distributed.run"),
        ("verl.workers.engine_workers", "peft", "hydra", "flash.backends.colocated", *LLAMA),
        (*TORCHS, "VERL_", "RAY_"),
    ),
}
# These start others of their own kind, so each gets a server of its own.
PARENTS = (
    "flash.environments.subreaper",
    "flash",
    "flash.launch.warm.daemon",
    "torch.distributed.run",
)
# A test that imports verl leaves these behind, which is no reason for another server.
SET_BY_IMPORTS = ("RAY_CLIENT_MODE", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
SERVERS_OF_A_KIND = 2
LONGEST_COMMAND = 2000
PR_SET_CHILD_SUBREAPER, PR_GET_CHILD_SUBREAPER = 36, 37

fork_exec = subprocess._fork_exec
_servers = {}
"""Each one's socket and process, by its kind and then its variables."""
_lock = threading.Lock()


def install(kinds=KINDS):
    _servers.update({kind: {} for kind in kinds})
    subprocess._fork_exec = _fork
    os.register_at_fork(after_in_child=_servers.clear)


def hide_from_psutil():
    """Tests look among their children for processes that were left behind."""
    import psutil

    children = psutil.Process.children

    def without_servers(process, recursive=False):
        ours = {own.pid for kind in [*_servers.values()] for _, own in [*kind.values()]}
        return [child for child in children(process, recursive) if child.pid not in ours]

    psutil.Process.children = without_servers


def _fork(*arguments):
    command, _, _, kept, folder, variables, stdin, _, _, stdout, _, stderr = arguments[:12]
    _, started, _, new_session, group, *_, before_exec, _ = arguments[12:]
    command = list(map(os.fsdecode, command))
    kind = _kind_of(command)
    is_limited = resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY
    if kind not in _servers or before_exec or is_limited:
        return fork_exec(*arguments)
    pairs = (os.fsdecode(pair).split("=", 1) for pair in variables or ())
    variables = dict(os.environ if variables is None else pairs)
    files = {n: n if file < 0 else file for n, file in enumerate((stdin, stdout, stderr))}
    files |= {file: file for file in kept}
    folder = Path(os.fsdecode(folder or ".")).resolve()
    request = (command, variables, folder, new_session, group, list(files), started)
    with _lock:
        # `flash` sets this before it imports transformers.
        own = {"TRANSFORMERS_VERBOSITY": "error"} | variables
        servers, key = _servers[kind], _key(kind, own)
        # It is put back only once it has answered, so that no answer goes to a later request.
        connection, process = servers.pop(key, None) or _start(kind, own)
        with _adopting_orphans():
            socket.send_fds(connection, [pickle.dumps(request)], list(files.values()))
            child = int(connection.recv(32))
        servers[key] = connection, process
        if len(servers) > SERVERS_OF_A_KIND:
            _stop(*servers.pop(next(iter(servers))))
    return child


def _kind_of(command):
    words = command[3:] if command[1:3] == ["-P", "-u"] else command[1:]
    if command[0] != sys.executable or words[:1] != ["-m"]:
        return None
    # A command that detaches imports too little to be worth a server.
    if len(os.fsencode(" ".join(command))) > LONGEST_COMMAND or "--detach" in command:
        return None
    names = {*words[1:2], " ".join(words[1:3])}
    return next((name for name, kind in KINDS.items() if names & set(kind.runs)), None)


def _key(kind, variables):
    names = (name for name in variables if name.startswith(KINDS[kind].reads))
    return frozenset((name, variables[name]) for name in names if name not in SET_BY_IMPORTS)


def _start(kind, variables):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    room = " " * LONGEST_COMMAND
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", __file__, kind, str(theirs.fileno()), room],
            env=variables,
            cwd="/",
            pass_fds=[theirs.fileno()],
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL),
        )
    assert ours.recv(32) == b"ready"
    return ours, process


def _stop(connection, process):
    connection.close()
    if process:
        process.kill()
        process.wait()


def stop_all():
    for servers in _servers.values():
        while servers:
            _stop(*servers.popitem()[1])


@contextmanager
def _adopting_orphans():
    """The server forks twice, and Linux then hands the orphan to this process."""
    prctl, was = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(was))
    prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(was.value))


def _serve(kind, connection, given):
    """Returns in each new process, with the command that it is to run."""
    key, set_by_imports = _key(kind, os.environ), dict(os.environ.items() - given.items())
    while True:
        message, files, *_ = socket.recv_fds(connection, 1 << 20, 32)
        if not message:
            os._exit(0)
        if not _fork_an_orphan():
            _close(files)
            continue
        command, variables, folder, new_session, group, numbers, started = pickle.loads(message)
        if new_session:
            os.setsid()
        if group >= 0:
            os.setpgid(0, group)
        connection.send(b"%d" % os.getpid())
        connection.close()
        if command[command.index("-m") + 1] in PARENTS:
            ours, connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
            if not os.fork():
                _close([*files, ours.detach()])
                continue
            connection.close()
            # Out of the way of the numbers that its files must get.
            with ours:
                high = fcntl.fcntl(ours, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1)
            install([kind])
            _servers[kind][key] = socket.socket(fileno=high), None
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(set_by_imports | variables)
        _show_as(command)
        _renumber(files, numbers)
        os.close(started)  # Popen returns once this is closed.
        return command


def _fork_an_orphan():
    if parent := os.fork():
        os.waitpid(parent, 0)
        return False
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)
    return True


def _close(files):
    for file in files:
        os.close(file)


def _renumber(files, numbers):
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    _close(files)
    for file, number in zip(moved, numbers, strict=True):
        os.dup2(file, number)
    _close(moved)


def _show_as(command):
    """Writes over the server's command line. Slashes before the program fill the rest."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    line = b"".join(os.fsencode(word) + b"\0" for word in command)
    ctypes.memmove(start, line.rjust(end - start, b"/"), end - start)


def _run(command):
    sys.orig_argv, sys.argv = command, command[command.index("-m") + 1 :]
    if command[1] == "-m":  # Without the server's -P and -u.
        sys.path.insert(0, str(Path.cwd()))
        if not os.environ.get("PYTHONUNBUFFERED"):
            sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    # Or runs that forgot their seed would still agree.
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
        sys.modules["numpy"].random.seed()
    if sys.argv[0] in USERS_CODE:
        del sys.modules[sys.argv[0]]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    first_variables = dict(os.environ)
    gc.disable()
    # The process that needs the module fails in the same way, where a test sees it.
    with suppress(Exception):
        for name in KINDS[sys.argv[1]].imports:
            import_module(name)
    gc.freeze()
    gc.enable()
    (requests := socket.socket(fileno=int(sys.argv[2]))).send(b"ready")
    _run(_serve(sys.argv[1], requests, first_variables))
