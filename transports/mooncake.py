"""One-sided writes by the Mooncake transfer engine, which spreads them over several cards."""

import json
import math
import os
import secrets
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import msgspec
import numpy as np

from ..events.codec import encode
from .address import Site, resolve
from .devices import active_ports, lockable_advice
from .direct import describe_targets, plan_write
from .memory import Memory
from .plugin import Listener, Target, Transport, UnavailableError, WriteOrder

_BATCH = 1024
"""Pieces in one call, which cannot be cut short."""
_MAX_PEERS = 1024
"""That are written to at one time."""
_INSECURE = (
    "Mooncake listens on every address, and whoever reaches it can read and write the pools, whatever the secret:"
    " pass insecure=True to the node, on a network that you trust"
)
_NO_LIBRARY = (
    "Mooncake cannot be imported ({}): run pip install 'kvratchet[mooncake]' (for CUDA, mooncake-transfer-engine),"
    " and install the system's libibverbs1, ibverbs-providers, libnuma1 and libcurl4"
)


class _Grant(msgspec.Struct, array_like=True):
    segment: str
    targets: bytes
    mark: int
    mark_address: int


@dataclass(slots=True, eq=False)
class _Write:
    order: WriteOrder
    cancelled: bool = False


class MooncakeTransport(Transport):
    """Over `devices`, by default all that are active. It cannot fence, so a failed room may quarantine its blocks."""

    name = "mooncake"
    fences = False

    def __init__(self, *, devices: Sequence[str] | str | None = None) -> None:
        self._devices = devices.split(",") if isinstance(devices, str) else list(devices or ())
        self._engine: Any = None
        self._lock = threading.Lock()
        self._queues: dict[str, OrderedDict[_Write, None]] = {}
        """By peer, while it has a thread. The first is under way."""
        self._by_ticket: dict[int, dict[_Write, None]] = {}
        self._moved_at: dict[str, float] = {}
        self._marks = np.full(1 + _MAX_PEERS, secrets.randbits(63) | 1, np.int64)
        """Ours, and places to read others' into. A successor may get our port and addresses, but not our mark."""
        self._free_marks = list(range(1, len(self._marks)))
        self._registering = threading.Lock()
        self._addresses: dict[Memory, Sequence[int]] = {}
        self._unregistered: deque[Memory] = deque()
        """They stay allocated until Mooncake has let go, since it would take a new pool there for the old one."""

    def start(self, site: Site, listener: Listener) -> None:
        module, engine_ip = self._check_all_is_there(site), resolve(site.host)
        engine = module.TransferEngine()
        host = f"[{engine_ip}]" if engine_ip.version == 6 else str(engine_ip)
        status = engine.initialize(host, "P2PHANDSHAKE", "rdma", ",".join(self._devices))
        # Where it finds no card that it can open, it reports success and uses TCP.
        topology: dict[str, list[list[str]]] = {} if status else json.loads(engine.get_local_topology()) or {}
        unused = set(self._devices) - {name for cards in topology.values() for some in cards for name in some}
        if unused or engine.register_memory(self._marks.ctypes.data, self._marks.nbytes):
            raise UnavailableError(
                f"Mooncake cannot use {', '.join(sorted(unused or self._devices))}, and says why on standard error;"
                f" {lockable_advice() or 'check that ibverbs-providers is installed and /dev/infiniband readable'}"
            )
        self._engine, self._listener, self._segment = engine, listener, f"{host}:{engine.get_rpc_port()}"

    def register(self, memory: Memory) -> None:
        addresses, lengths = zip(*memory.regions(), strict=True)
        with self._registering:
            self._let_go()
            for done, region in enumerate(zip(addresses, lengths, strict=True)):
                if self._engine.register_memory(*region):
                    for address in addresses[:done]:
                        self._engine.unregister_memory(address)
                    why = lockable_advice() or "it takes no pool that lies in between another's blocks"
                    raise UnavailableError(f"Mooncake cannot pin the {sum(lengths):,} bytes of {memory.name!r}: {why}")
            self._addresses[memory] = addresses

    def unregister(self, memory: Memory) -> None:
        self._unregistered.append(memory)
        threading.Thread(target=self._unregister, name="kvratchet-mooncake", daemon=True).start()

    def grant(self, ticket: int, targets: Sequence[Target]) -> bytes:
        return encode(_Grant(self._segment, describe_targets(targets), self._marks.item(0), self._marks.ctypes.data))

    def write(self, order: WriteOrder) -> None:
        with self._lock:
            if order.peer not in self._queues:  # a thread for each, so that a dead one delays nobody else
                serve = threading.Thread(target=self._serve, args=[order.peer], name="kvratchet-mooncake", daemon=True)
                serve.start()
            self._queues.setdefault(order.peer, OrderedDict())[write := _Write(order)] = None
            self._by_ticket.setdefault(order.ticket, {})[write] = None

    def idle_s(self, peer: str, ticket: int) -> float:
        return time.monotonic() - self._moved_at.get(peer, -math.inf)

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
        """The engine stops with its last reference, which a call that is under way keeps."""
        with self._registering:
            self._engine = None
            self._addresses.clear()

    def __str__(self) -> str:
        return ", ".join(self._devices) or self.name

    def _check_all_is_there(self, site: Site) -> Any:
        """Before anything listens."""
        lacks, module = [] if site.insecure else [_INSECURE], None
        try:
            active = list(dict.fromkeys(port.device for port in active_ports()))
            self._devices = self._devices or active
            if unknown := [device for device in self._devices if device not in active]:
                lacks.append(f"{unknown[0]!r} is not an active RDMA device; there is {', '.join(active)}")
        except UnavailableError as error:
            lacks.append(str(error))
        try:
            module = import_module("mooncake.engine")
        except ImportError as error:
            lacks.append(_NO_LIBRARY.format(error))
        if "MC_FORCE_TCP" in os.environ:
            lacks.append('MC_FORCE_TCP would turn RDMA off: unset it, or use transport="tcp"')
        if lacks:
            raise UnavailableError("; and ".join(lacks))
        return module

    def _unregister(self) -> None:
        with self._registering:
            self._let_go()

    def _let_go(self) -> None:
        while self._unregistered and self._engine is not None:
            memory = self._unregistered.popleft()
            for address in self._addresses.pop(memory):
                self._engine.unregister_memory(address)

    def _serve(self, peer: str) -> None:
        is_last = False
        while not is_last:
            with self._lock:
                write = next(iter(queue := self._queues[peer]))
            why, in_doubt = self._transfer(write)
            with self._lock:
                self._remove(write)
                if is_last := not queue:
                    del self._queues[peer]
                    self._moved_at.pop(peer, None)
            if why is None:
                self._listener.landed(write.order)
            else:
                self._listener.failed(write.order, why, in_doubt=in_doubt)

    def _remove(self, write: _Write) -> None:
        del self._queues[write.order.peer][write], (of_ticket := self._by_ticket[write.order.ticket])[write]
        if not of_ticket:
            del self._by_ticket[write.order.ticket]

    def _transfer(self, write: _Write) -> tuple[str | None, bool]:
        """Why it failed, if it did, and whether it is in doubt. An error does not stop what Mooncake has begun."""
        try:
            grant = msgspec.msgpack.decode(write.order.grant, type=_Grant)
            pieces = plan_write(write.order, grant.targets)
        except Exception as error:
            return str(error), False
        for first in range(0, len(pieces), _BATCH):
            if write.cancelled or (engine := self._engine) is None:
                return "cancelled", False
            try:
                if not self._is_its_grantor(engine, grant):
                    return f"whoever granted these blocks does not answer at {grant.segment}", False
                # The synchronous call submits again after an error, and can succeed with the first try still under way.
                batch = engine.batch_transfer_async_write(grant.segment, *pieces[first : first + _BATCH].T.tolist())
                status = engine.get_batch_transfer_status([batch]) if batch else -1
            except Exception as error:
                status = error
            if status:
                return f"Mooncake's write to {grant.segment} failed with {status!r}; see its standard error", True
            self._moved_at[write.order.peer] = time.monotonic()
        return None, False

    def _is_its_grantor(self, engine: Any, grant: _Grant) -> bool:
        place = self._marks[(slot := self._free_marks.pop()) :][:1]
        place[0] = 0
        status = engine.transfer_sync_read(grant.segment, place.ctypes.data, grant.mark_address, place.nbytes)
        is_same = not status and place.item() == grant.mark
        self._free_marks.append(slot)
        return is_same
