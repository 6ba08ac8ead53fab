"""The `mooncake` transport: one-sided writes by the Mooncake transfer engine, over several network cards."""

import json
import math
import os
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import msgspec
import numpy as np

from ..events.codec import encode
from .address import Site, resolve
from .devices import active_ports, memlock_advice
from .direct import describe_targets, plan_write
from .memory import Memory
from .pinning import PinnedRanges
from .plugin import Listener, Target, Transport, UnavailableError, WriteOrder

_BATCH_PIECES = 1024
"""The most pieces in one call to Mooncake. A call cannot be cancelled."""
_MAX_PEERS = 1024
"""The most peers that can be written to at once."""
_INSECURE = (
    "Mooncake listens on every address, and whoever reaches it can read and write the pools, whatever the secret:"
    " on a network that you trust, turn on option insecure"
)
_NO_LIBRARY = (
    "Mooncake cannot be imported ({}): run pip install 'kvratchet[mooncake]', or for GPU memory install"
    " mooncake-transfer-engine with CUDA 12 and mooncake-transfer-engine-cuda13 with CUDA 13;"
    " also install the system's libibverbs1, ibverbs-providers, libnuma1 and libcurl4"
)


class _Grant(msgspec.Struct, array_like=True):
    """A grant as sent to the writer: Mooncake's address of the receiver, the blocks, and the receiver's instance id."""

    segment: str
    targets: bytes
    instance_id: int
    instance_id_address: int


@dataclass(slots=True, eq=False)
class _Write:
    order: WriteOrder
    cancelled: bool = False


class MooncakeTransport(Transport):
    """One-sided RDMA writes by the Mooncake transfer engine, which spreads them over several network cards.

    It needs an RDMA device, the `mooncake` extra, and enough lockable memory to pin whole pools. Mooncake's own `MC_`
    variables apply, except that `MC_FORCE_TCP` is refused.

    Mooncake listens on every address, and anyone who reaches it can read and write the pools, whatever the secret. The
    node must therefore have `insecure=True`.

    It cannot fence. If a failed room's writer never drains, the room's blocks stay in quarantine until that writer is
    declared dead.

    Args:
        devices: The names of the RDMA devices to use, as a sequence or separated by commas. By default it uses all that
            are active.
    """

    name = "mooncake"
    """The name by which `Node(transport=...)` chooses it."""
    fences = False
    """False, because Mooncake cannot cut off a writer."""

    def __init__(self, *, devices: Sequence[str] | str | None = None) -> None:
        self._devices = devices.split(",") if isinstance(devices, str) else list(devices or ())
        self._engine: Any = None
        self._lock = threading.Lock()
        self._queues: dict[str, OrderedDict[_Write, None]] = {}
        """The writes to each peer that has a writing thread. The first in each queue is in progress."""
        self._by_ticket: dict[int, dict[_Write, None]] = {}
        self._progress_at: dict[str, float] = {}
        self._instance_ids = np.full(1 + _MAX_PEERS, secrets.randbits(63) | 1, np.int64)
        """This plugin's random id in slot 0, and further slots into which the ids of receivers are read.

        A restarted receiver may get the same port and addresses, but has another id.
        """
        self._free_slots = list(range(1, len(self._instance_ids)))
        self._pinned = PinnedRanges("Mooncake", self._pin)

    def start(self, site: Site, listener: Listener) -> None:
        module, engine_ip = self._check_requirements(site), resolve(site.host)
        engine = module.TransferEngine()
        host = f"[{engine_ip}]" if engine_ip.version == 6 else str(engine_ip)
        status = engine.initialize(host, "P2PHANDSHAKE", "rdma", ",".join(self._devices))
        # If Mooncake can open no card, it reports success and uses TCP, so check which cards it has.
        topology: dict[str, list[list[str]]] = {} if status else json.loads(engine.get_local_topology()) or {}
        unused = set(self._devices) - {name for cards in topology.values() for some in cards for name in some}
        if unused or engine.register_memory(self._instance_ids.ctypes.data, self._instance_ids.nbytes):
            raise UnavailableError(
                f"Mooncake cannot use {', '.join(sorted(unused or self._devices))}, and says why on standard error;"
                f" {memlock_advice() or 'check that ibverbs-providers is installed and /dev/infiniband readable'}"
            )
        self._engine, self._listener, self._segment = engine, listener, f"{host}:{engine.get_rpc_port()}"

    def register(self, memory: Memory) -> None:
        self._pinned.add(memory)

    def unregister(self, memory: Memory) -> None:
        self._pinned.remove(memory)

    def grant(self, ticket: int, targets: Sequence[Target]) -> bytes:
        self._pinned.has_had_rooms = True
        return encode(
            _Grant(self._segment, describe_targets(targets), self._instance_ids.item(0), self._instance_ids.ctypes.data)
        )

    def write(self, order: WriteOrder) -> None:
        self._pinned.has_had_rooms = True
        with self._lock:
            if order.peer not in self._queues:  # Each peer has its own thread, so a dead peer delays no other.
                thread = threading.Thread(
                    target=self._run_writes, args=[order.peer], name="kvratchet-mooncake", daemon=True
                )
                thread.start()
            self._queues.setdefault(order.peer, OrderedDict())[write := _Write(order)] = None
            self._by_ticket.setdefault(order.ticket, {})[write] = None

    def idle_s(self, peer: str, ticket: int) -> float:
        return time.monotonic() - self._progress_at.get(peer, -math.inf)

    def cancel(self, ticket: int) -> None:
        unstarted: list[_Write] = []
        with self._lock:
            for write in list(self._by_ticket.get(ticket, ())):
                write.cancelled = True
                if write is not next(iter(self._queues[write.order.peer])):
                    self._remove(write)
                    unstarted.append(write)
        for write in unstarted:
            self._listener.failed(write.order, "cancelled", in_doubt=False)

    def close(self) -> None:
        """Drop the engine. It stops with its last reference, so a call that is in progress keeps it running."""
        self._pinned.close(unpin=False)
        self._engine = None

    def __str__(self) -> str:
        return ", ".join(self._devices) or self.name

    def _check_requirements(self, site: Site) -> Any:
        """Return Mooncake's module, or raise `UnavailableError` with every unmet requirement. Nothing listens yet."""
        problems, module = [] if site.insecure else [_INSECURE], None
        try:
            active = list(dict.fromkeys(port.device for port in active_ports()))
            self._devices = self._devices or active
            if unknown := [device for device in self._devices if device not in active]:
                problems.append(f"{unknown[0]!r} is not an active RDMA device; there is {', '.join(active)}")
        except UnavailableError as error:
            problems.append(str(error))
        try:
            module = import_module("mooncake.engine")
        except ImportError as error:
            problems.append(_NO_LIBRARY.format(error))
        if "MC_FORCE_TCP" in os.environ:
            problems.append('MC_FORCE_TCP would turn RDMA off: unset it, or use transport="tcp"')
        if problems:
            raise UnavailableError("; and ".join(problems))
        return module

    def _pin(self, span: range, memory: Memory) -> Callable[[], object]:
        if self._engine.register_memory(span.start, len(span)):
            why = memlock_advice() or "it says why on standard error"
            raise UnavailableError(f"Mooncake cannot pin {len(span):,} bytes of {memory.name!r}: {why}")
        return partial(self._engine.unregister_memory, span.start)

    def _run_writes(self, peer: str) -> None:
        """Carry out the writes to one peer in order, until its queue is empty."""
        is_last = False
        while not is_last:
            with self._lock:
                write = next(iter(queue := self._queues[peer]))
            why, in_doubt = self._transfer(write)
            with self._lock:
                self._remove(write)
                if is_last := not queue:
                    del self._queues[peer]
                    self._progress_at.pop(peer, None)
            if why is None:
                self._listener.landed(write.order)
            else:
                self._listener.failed(write.order, why, in_doubt=in_doubt)

    def _remove(self, write: _Write) -> None:
        del self._queues[write.order.peer][write], (of_ticket := self._by_ticket[write.order.ticket])[write]
        if not of_ticket:
            del self._by_ticket[write.order.ticket]

    def _transfer(self, write: _Write) -> tuple[str | None, bool]:
        """Carry out a write. Return why it failed, or None, and whether it is in doubt.

        An error from Mooncake leaves the write in doubt, because it does not stop the pieces that have begun.
        """
        try:
            grant = msgspec.msgpack.decode(write.order.grant, type=_Grant)
            pieces = plan_write(write.order, grant.targets)
        except Exception as error:
            return str(error), False
        for first in range(0, len(pieces), _BATCH_PIECES):
            if write.cancelled or (engine := self._engine) is None:
                return "cancelled", False
            try:
                if not self._is_same_receiver(engine, grant):
                    return f"whoever granted these blocks does not answer at {grant.segment}", False
                # The synchronous call retries after an error, and can return while its first try is still writing.
                batch = engine.batch_transfer_async_write(
                    grant.segment, *pieces[first : first + _BATCH_PIECES].T.tolist()
                )
                status = engine.get_batch_transfer_status([batch]) if batch else -1
            except Exception as error:
                status = error
            if status:
                return f"Mooncake's write to {grant.segment} failed with {status!r}; see its standard error", True
            self._progress_at[write.order.peer] = time.monotonic()
        return None, False

    def _is_same_receiver(self, engine: Any, grant: _Grant) -> bool:
        """Return whether the process at the grant's address is the one that made it, by reading its instance id."""
        id_buffer = self._instance_ids[(slot := self._free_slots.pop()) :][:1]
        id_buffer[0] = 0
        status = engine.transfer_sync_read(
            grant.segment, id_buffer.ctypes.data, grant.instance_id_address, id_buffer.nbytes
        )
        is_same = not status and id_buffer.item() == grant.instance_id
        self._free_slots.append(slot)
        return is_same
