"""Starts a group's ranks on this machine, and sees to it that none outlives its leader or listens to other hosts."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial

from ...events.codec import encode
from .rank import LaunchConfig, run_launched
from .torch_stores import confine_once_imported

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from kvratchet.runtime.groups.launcher import run_rank; run_rank()"
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
"""Without them, gloo, NCCL and TensorPipe listen on an address that other hosts can reach."""

_leader_pipes: set[int] = set()
"""The leader's end of a pipe to each rank. The kernel kills the rank when that end closes."""


def _close_leader_pipes() -> None:
    """Close a forked child's copies, which would keep the ranks alive after the leader's death."""
    while _leader_pipes:
        os.close(_leader_pipes.pop())


os.register_at_fork(after_in_child=_close_leader_pipes)


class _RankProcess:
    """The process of one rank. It leads a process group of its own, so that what it starts ends with it."""

    def __init__(self, env: Mapping[str, str], on_exit: Callable[[str], None]) -> None:
        theirs, self._leader_pipe = os.pipe()
        _leader_pipes.add(self._leader_pipe)
        self._lock = threading.Lock()
        try:
            command = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=env, pass_fds=[theirs], start_new_session=True
            )
            # The kernel then kills them when our end closes, even if they are stopped or hold the GIL.
            fcntl.fcntl(theirs, fcntl.F_SETOWN, -self._process.pid)
            fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)
        except BaseException:
            self._close_leader_pipe()
            raise
        finally:
            os.close(theirs)
        self.reaper = threading.Thread(target=self._reap, args=[on_exit], name="kvratchet-reaper", daemon=True)
        self.reaper.start()

    def send_config(self, config: LaunchConfig) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as stdin:  # `_reap` says why it exited.
            stdin.write(encode(config))

    def kill(self) -> None:
        with self._lock, suppress(ProcessLookupError):
            if self._process.returncode is None:  # Until it is reaped, no other process can have its id.
                os.killpg(self._process.pid, signal.SIGKILL)

    def _reap(self, on_exit: Callable[[str], None]) -> None:
        with suppress(ChildProcessError):  # The leader may ignore SIGCHLD.
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        self.kill()
        with self._lock:
            status = self._process.wait()
        self._close_leader_pipe()
        how = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
        on_exit(f"its process {how}" + (f" ({signal.strsignal(-status)})" if status < 0 else ""))

    def _close_leader_pipe(self) -> None:
        _leader_pipes.discard(self._leader_pipe)
        os.close(self._leader_pipe)


class Launcher:
    """Starts and stops the processes of one group, and calls `on_exit` with the rank and the cause when one exits."""

    def __init__(self, world_size: int, env: Mapping[str, str], on_exit: Callable[[int, str], None]) -> None:
        if not hasattr(fcntl, "F_SETSIG"):
            raise OSError(f"WorkerGroup.launch needs Linux, not {sys.platform}; start the ranks yourself and use adopt")
        if not all(isinstance(text, str) for pair in env.items() for text in pair):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError("env maps strings to strings")
        self._world_size = world_size
        self._env = env
        self._on_exit = on_exit
        self._ranks: list[_RankProcess] = []
        # Bound but not listening: rank 0 can listen on the port, and the kernel gives it to nobody else.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))

    def start(self, config: LaunchConfig) -> None:
        for rank in range(self._world_size):
            self._ranks.append(_RankProcess(self._environment(rank), partial(self._on_exit, rank)))
            self._ranks[rank].send_config(config)

    def stop(self, at_once: Collection[int], timeout: float) -> None:
        """Kill the ranks in `at_once` now, and the others if they have not exited in time."""
        end = time.monotonic() + timeout
        try:
            for rank, process in enumerate(self._ranks):
                if rank in at_once:
                    process.kill()
            for process in self._ranks:
                process.reaper.join(min(end - time.monotonic(), threading.TIMEOUT_MAX))
        finally:
            for process in self._ranks:
                process.kill()
            self._reservation.close()
        for process in self._ranks:
            process.reaper.join()

    def _environment(self, rank: int) -> dict[str, str]:
        """Return a rank's environment, with the variables that torchrun would set."""
        # If torchrun has started the leader, its own variables would point these ranks at its store.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
        host, port = self._reservation.getsockname()
        size = self._world_size
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": 0}
        return {
            **dict.fromkeys(_INTERFACE_VARIABLES, "lo"),
            **({"OMP_NUM_THREADS": "1"} if size > 1 else {}),
            **inherited,
            "MASTER_ADDR": host,
            "MASTER_PORT": str(port),
            **self._env,
            **{name: str(number) for name, number in place.items()},
        }


def run_rank() -> None:
    """The program of a launched rank."""
    confine_once_imported()
    run_launched()
