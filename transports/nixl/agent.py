"""The calls of NIXL. No other module imports it.

They go to NIXL's bindings and not to its `nixl_agent`, whose progress thread spins a core even when it is idle.
"""

import ctypes
import os
import secrets
from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..devices import memlock_advice
from ..memory import Memory
from ..plugin import UnavailableError
from .paths import Paths

_OLDEST = (1, 5)
"""The oldest NIXL whose UCX is known to have the settings that keep blocks off TCP. UCX ignores unknown ones."""
_PROGRESS_SLEEP_US = 10_000
"""The longest sleep of NIXL's progress thread. Network events wake it sooner."""
_MAX_PROBES = 4096


def import_bindings() -> Any:
    """Return NIXL's bindings, or raise `UnavailableError`."""
    # NIXL's wheel has its own copy of this library. If the system's is loaded later, the process crashes at its exit.
    with suppress(OSError):
        ctypes.CDLL("libnl-route-3.so.200")
    try:
        import_module("psutil")
        bindings, found = import_module("nixl._bindings"), version("nixl")
    except ImportError as error:
        raise UnavailableError(f"NIXL cannot be imported ({error}): run pip install 'kvratchet[nixl]'") from None
    if tuple(map(int, found.split(".")[:2])) < _OLDEST:
        raise UnavailableError(f"NIXL {found} is too old: run pip install 'kvratchet[nixl]'")
    return bindings


class Agent:
    """A NIXL agent with the UCX backend. Any thread may use it. Its methods raise NIXL's own errors."""

    def __init__(self, bindings: Any, paths: Paths) -> None:
        self.name = secrets.token_hex(16)
        self._bindings = bindings
        self._probes: deque[bytes] = deque(maxlen=_MAX_PROBES)
        config = bindings.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _PROGRESS_SLEEP_US
        config.syncMode = bindings.NIXL_THREAD_SYNC_STRICT
        self._agent = bindings.nixlAgent(self.name, config)
        try:
            with _ucx_settings(paths.settings()):
                self._agent.createBackend("UCX", {})
        except Exception as error:
            del self._agent
            causes: list[str | None] = []
            if paths.cards:
                causes = ["NIXL's wheel has drivers only for NVIDIA's cards and for EFA", memlock_advice()]
            elif "UCX_TLS" in os.environ:
                causes = ["without an RDMA card, UCX_TLS must not rule out tcp"]
            why = f"NIXL cannot start UCX, and prints why. It was to use {paths}, and failed with {error}"
            raise UnavailableError("; ".join([why, *filter(None, causes)])) from None

    def pin(self, span: range, memory: Memory) -> Callable[[], object]:
        """Register addresses of a pool, and return what unregisters them. Raise `UnavailableError` on failure."""
        ranges = self._bindings.nixlRegDList(self._kind(memory.gpu), [(span.start, len(span), memory.gpu or 0, "")])
        try:
            self._agent.registerMem(ranges, [])
        except Exception as error:
            advice = memlock_advice() if memory.gpu is None else "if UCX_TLS is set, it needs cuda_copy and cuda_ipc"
            raise UnavailableError(
                f"NIXL cannot register {len(span):,} bytes of {memory.name!r} ({error}), and prints why"
                + (f"; {advice}" if advice else "")
            ) from None
        return partial(self._agent.deregisterMem, ranges, [])

    def metadata(self) -> bytes:
        """Return what a writer needs to connect to this agent, and to write to its pools."""
        return self._agent.getLocalMD()

    def connect(self, name: str, metadata: bytes, probe: bytes) -> None:
        """Begin to connect to another agent, and send it a probe."""
        if name != self.name:
            self._agent.loadRemoteMD(metadata)
        self._agent.genNotif(name, probe)

    def disconnect(self, name: str) -> None:
        if name != self.name and self._is_connected(name):  # NIXL itself drops a connection that has broken.
            self._agent.invalidateRemoteMD(name)

    def has_seen(self, probe: bytes) -> bool:
        for probes in self._agent.getNotifs({}, []).values():
            self._probes += probes
        return probe in self._probes

    def prepare(self, name: str, pieces: NDArray[np.int64], gpus: tuple[int | None, int | None]) -> int:
        """Return the handle of a write of pieces from `plan_write`. `gpus` are those of its source and its target."""
        sides: list[Any] = []
        for addresses, gpu in zip((pieces[:, 0], pieces[:, 1]), gpus, strict=True):
            table = np.column_stack((addresses, pieces[:, 2], np.full_like(addresses, gpu or 0)))
            sides.append(self._bindings.nixlXferDList(self._kind(gpu), table.astype(np.uint64)))
        return self._agent.createXferReq(self._bindings.NIXL_WRITE, *sides, name, "", [])

    def post(self, handle: int) -> None:
        self._agent.postXferReq(handle, "")

    def has_landed(self, handle: int) -> bool:
        return self._agent.getXferStatus(handle) == self._bindings.NIXL_SUCCESS

    def release(self, handle: int) -> None:
        """Free a handle. This does not stop a write that is under way."""
        with suppress(Exception):  # NIXL logs the error, and nothing depends on it.
            self._agent.releaseXferReq(handle)

    def close(self) -> None:
        """Drop the last reference to the agent, which closes its connections and joins its thread."""
        del self._agent

    def _is_connected(self, name: str) -> bool:
        nothing = self._bindings.nixlXferDList(self._bindings.DRAM_SEG)
        return self._agent.checkRemoteMD(name, nothing) == self._bindings.NIXL_SUCCESS

    def _kind(self, gpu: int | None) -> Any:
        return self._bindings.DRAM_SEG if gpu is None else self._bindings.VRAM_SEG


@contextmanager
def _ucx_settings(settings: Mapping[str, str]) -> Generator[None]:
    """Put settings of UCX in the environment until the `with` block ends.

    NIXL's own parameter for them cannot hold a list, and gives way to a variable that is already set.
    """
    variables = {f"UCX_{name}": value for name, value in settings.items()}
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before:
            del os.environ[name]
        os.environ.update(before)
