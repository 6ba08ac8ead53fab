"""The object that an engine embeds."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any, Self

from ..events.event import Event
from ..events.log import LogError
from ..events.peers import address_of, check_name, is_peer
from ..events.record import Record
from ..fsm.machine import Machine
from ..fsm.peer.liveness import Timeouts
from ..fsm.peer.machine import PEER, DeclaredDead
from ..fsm.room.protocol import Deadlines
from ..fsm.table import D, Entity
from ..transports.plugin import Transport
from ..transports.pool import Pool
from .desk import Quarantined, RoomDesk
from .driver import Driver
from .host import Host
from .room import Receiver, Room, Sender, Status
from .subscription import subscribe
from .switchboard import Switchboard
from .work import Handlers, WorkRunner

_pinned: list[object] = []
"""Memory that a peer may still write to. Freeing it could corrupt whatever took its place."""


class QuarantineError(RuntimeError):
    """A node closed without proof that some of its blocks are safe from writes."""


class Node:
    """One process's endpoint: its rooms, its own machines, and its log. Any thread may use it."""

    _desk_type: type[RoomDesk] = RoomDesk

    def __init__(
        self,
        name: str,
        *,
        listen: str = "tcp://127.0.0.1:0",
        insecure: bool = False,
        transport: str | Transport = "tcp",
        log: str | os.PathLike[str] | None = None,
        durable: bool = False,
        machines: Iterable[Machine[Any]] = (),
        effects: Handlers | None = None,
        timeouts: Timeouts | None = None,
    ) -> None:
        self.name = check_name(name)
        if not isinstance(timeouts, Timeouts | None):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"timeouts must be a Timeouts(...), not {timeouts!r}")
        driver = self._make_driver(listen, insecure, log)
        with ExitStack() as on_error:
            on_error.callback(driver.stop)
            plugin = driver.load_transport(transport) if isinstance(transport, str) else transport
            self._host = host = Host(name, driver, machines, durable, timeouts or Timeouts())
            on_error.callback(host.journal.log.close)
            self._switchboard = Switchboard(host, fences=plugin.fences)
            self._desk = self._desk_type(host, plugin)
            WorkRunner(host, effects or {})
            on_error.pop_all()
        self.address = driver.address
        """Where peers reach it, with the port that it got."""
        self.peer = host.peer
        """This incarnation's id. As a `source`, it means this incarnation and no successor."""
        with host.lock:  # so that nothing is received, and no thread is started twice, before recovery ends
            driver.start(self._switchboard)
            host.resume()

    def _make_driver(self, listen: str, insecure: bool, log: str | os.PathLike[str] | None) -> Driver:
        from .live import LiveDriver  # a simulation does without anyio and ZMQ

        return LiveDriver(listen, insecure, log)

    # Rooms

    def register(self, name: str, layers: Any) -> Pool:
        """Makes tensors or arrays, with the block on axis 0, a pool. Pools on two nodes meet by name."""
        return self._desk.register(name, layers)

    def sender(
        self,
        id: int | str,
        pool: Pool,
        *,
        attempt: int = 0,
        request: int | str | None = None,
        deadlines: Deadlines | None = None,
    ) -> Sender:
        return self._desk.sender(id, pool, attempt, request, deadlines)

    def receiver(
        self,
        id: int | str,
        pool: Pool,
        blocks: Iterable[int] | None = None,
        *,
        source: str,
        start: int = 0,
        attempt: int = 0,
        request: int | str | None = None,
        deadlines: Deadlines | None = None,
    ) -> Receiver:
        """`blocks` takes the request's blocks from `start` on. Without them, call `receive` later."""
        return self._desk.receiver(id, pool, blocks, source, start, attempt, request, deadlines)

    def status(self, id: int | str, attempt: int = 0) -> Status | None:
        """None for a room that was not opened here, or is long closed."""
        self._host.driver.polled()
        return self._desk.status(id, attempt)

    def changes(self, timeout: float | None = 0) -> list[Room]:
        """The rooms whose status or releasability changed since the last call, waiting for one if asked."""
        return self._desk.changes.take(timeout)

    def quarantined(self) -> list[Quarantined]:
        return self._desk.quarantined()

    def declare_dead(self, peer: str) -> None:
        """Logs your word that the peer's process has exited, which frees what waits for it to drain."""
        if not is_peer(peer):
            raise ValueError(f"{peer!r} is not a peer id; take one from quarantined() or from a Failure")
        with self._host.lock:
            self._host.check_usable()
            self._host.submit(PEER, peer, DeclaredDead())

    # Users' own machines

    def submit(self, machine: Machine[Any], key: str, event: Event) -> Record[Event]:
        """Steps the event and all that follows from it. On a durable node, returns once that is stored."""
        host = self._host
        with host.lock:
            host.check_usable()
            now = host.now()
            record = host.engine.submit(machine, key, event, now)
            host.settle(now)
        if host.durable:
            host.wait_stored(record.seq)
        return record

    def get(self, machine: Machine[D], key: str) -> Entity[D] | None:
        self._host.driver.polled()
        with self._host.lock:
            return self._host.engine.get(machine, key)

    def subscribe(self, subscriber: Callable[[Record[Event]], object]) -> Callable[[], None]:
        """Calls it with each new record, in order, on another thread. Returns a function that ends this."""
        return subscribe(self._host, subscriber)

    # Time, and the end

    def now(self) -> float:
        """In seconds. Use this and `sleep`, and the same loop runs in the simulator."""
        self._host.driver.polled()
        return self._host.driver.now()

    def sleep(self, seconds: float) -> None:
        self._host.driver.sleep(seconds)

    def close(self, timeout: float = 5) -> None:
        """Aborts what is unfinished, waits for its blocks, says goodbye and stops every thread.

        Raises `QuarantineError` if some blocks still lack proof; their pools then stay allocated.
        """
        host, desk = self._host, self._desk
        with host.lock:
            first, host.closing = not host.closing, True
            peers = host.liveness.watched()
        if not first:
            host.wait(host, lambda: host.closed, None)
            return
        try:
            self._wind_down(peers, timeout)
        finally:
            desk.stop_transport()
            try:
                host.stop()
            finally:
                self._pin(desk.release_after_stop())

    def _wind_down(self, peers: Iterable[str], timeout: float) -> None:
        host, desk = self._host, self._desk
        with host.lock:
            if not host.is_running():
                return
            for close_role in host.on_close:
                close_role()
            desk.close_all()
            aborts_end_at = host.engine.seq
        host.wait(desk, desk.is_settled, timeout)
        if host.durable:  # so that what the aborts owe goes out ahead of the goodbye
            with suppress(LogError):
                host.wait_stored(aborts_end_at, timeout)
        with host.lock:
            for peer in peers:
                if address_of(peer) != self.address:
                    self._switchboard.say_goodbye(peer)

    def _pin(self, unproven: list[Room]) -> None:
        if unproven:
            _pinned.append(self._desk)
            pools = ", ".join(sorted({repr(room._pool.name) for room in unproven}))  # pyright: ignore[reportPrivateUsage]
            raise QuarantineError(
                f"{len(unproven)} room(s) of {self.name} closed without proof that their writes have stopped,"
                f" so pool {pools} stays allocated; do not reuse it"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Node {self.peer}>"
