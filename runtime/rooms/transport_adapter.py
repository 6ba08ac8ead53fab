"""Joins the room machines to the transport: starts their writes, and brings back how those ended."""

# pyright: reportPrivateUsage=false

import math
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any, cast

from ...events.event import Event, Failure, Message
from ...events.text import loggable
from ...fsm.engine import Asked
from ...fsm.room import protocol, sender_data
from ...fsm.room.hold import HOLD, Fenced
from ...fsm.room.sender import SENDER, announce_writing
from ...fsm.room.sender_data import WriteFailed, Written
from ...fsm.table import Entity
from ...transports.plugin import EVENT_POLL_S, REVOKED, Transport, WriteOrder
from ..core.host import Host
from ..core.messaging import Handshake, Switchboard
from .room import Room, Sender

_LISTENER = "transport"


class Dock:
    def __init__(self, host: Host, transport: Transport, held: Mapping[int, Room], switchboard: Switchboard) -> None:
        self.transport = transport
        self.held = held
        """By ticket, the rooms that are not yet releasable."""
        self.sent_bytes: Counter[str] = Counter()
        """By pool."""
        self._host = host
        self._switchboard = switchboard
        self._awaiting: dict[int, deque[tuple[Any, WriteOrder]]] = {}
        """By ticket, the writes whose blocks are still being computed, each with the event that will say when."""
        self._is_awaiting = False
        host.perform(protocol.Write, self._write)
        host.perform(protocol.CancelWrites, self._cancel)
        host.perform(protocol.Revoke, lambda effect, _: transport.revoke(effect.ticket))
        host.perform(protocol.Fence, lambda effect, _: transport.fence(effect.ticket, effect.writers))
        switchboard.listeners[_LISTENER] = self._hear
        host.engine.store(SENDER).time_left = self._time_left

    def close(self) -> None:
        """The transport gets no call after this one."""
        with self._host.lock:
            for effect in (protocol.Write, protocol.CancelWrites, protocol.Revoke, protocol.Fence):
                self._host.perform(effect, lambda _effect, _asked: None)
            del self._switchboard.listeners[_LISTENER]
            self._host.engine.store(SENDER).time_left = None
        self.transport.close()

    def tell(self, peer: str, message: bytes) -> None:
        host = self._host
        with host.lock:
            if not host.closed:
                self._switchboard.hint(peer, _LISTENER, Handshake(message))
                host.driver.flush_sends()

    def landed(self, order: WriteOrder) -> None:
        with self._host.lock:
            self.sent_bytes[order.memory.name] += len(order.blocks) * order.memory.geometry.bytes_per_block(
                order.source
            )
            self._end_write(order, Written(order.number))

    def failed(self, order: WriteOrder, why: str, *, in_doubt: bool) -> None:
        failure = Failure("aborted" if why == REVOKED else "write_failed", loggable(why), order.peer)
        self._end_write(order, WriteFailed(order.number, failure, in_doubt))

    def fenced(self, ticket: int) -> None:
        if ticket not in self.held:  # as after every success, so it is worth sparing the lock
            return
        with self._host.lock:
            room = self.held.get(ticket)
            if room is not None and self._host.is_running():
                self._host.submit(HOLD, protocol.hold_key(room._key, ticket), Fenced())

    def dropped(self, why: str) -> None:
        with self._host.lock:
            self._switchboard.drop(why)

    def _hear(self, message: Message, _: float) -> None:
        try:
            self.transport.hear(message.sender, cast(Handshake, message).data)
        except Exception:
            self._switchboard.drop("a message that the transport could not read")

    def _time_left(self, room: Entity[sender_data.SenderData], deadline_s: float) -> float:
        """A room's `progress` deadline runs only while no byte moves to a peer that it is writing to."""
        if room.state != protocol.TRANSFERRING:
            return 0
        unstarted = {order.number for _, order in self._awaiting.get(room.data.ticket, ())}
        peers = {write.peer for write in room.data.all_writes() if write.number not in unstarted}
        # A peer that holds the GIL cannot read, so it does not count as idle. `Timeouts.busy` limits that wait.
        is_busy = self._host.liveness.is_busy
        try:
            idle_s = [0 if is_busy(peer) else self.transport.idle_s(peer, room.data.ticket) for peer in peers]
            left_s = deadline_s - max(idle_s, default=math.inf)
        except Exception:  # A plugin's fault must not leave the room without a deadline.
            return 0
        if left_s > 0:
            self._host.engine.effects.extend((send, SENDER.name, room.key, room.seq) for send in announce_writing(room))
        return left_s

    def _write(self, write: protocol.Write, _: Asked) -> None:
        room = cast(Sender | None, self.held.get(write.ticket))
        if room is None:
            return
        memory = room._pools[write.pool]._memory
        assert memory is not None
        order = WriteOrder(
            write.ticket, write.number, write.peer, write.grant, memory, write.blocks, write.source,
            write.pool, write.offset, write.target,
        )  # fmt: skip
        if (event := room._computed_by[write.chunk][write.pool]) is not None:
            self._awaiting.setdefault(write.ticket, deque()).append((event, order))
            if not self._is_awaiting:
                self._is_awaiting = True
                self._host.driver.run_in_background(self._await_events)
        else:
            self._start(order)

    def _start(self, order: WriteOrder) -> None:
        try:
            self.transport.write(order)
        except Exception as error:
            self.failed(order, f"the transport refused the write: {error!r}", in_doubt=True)

    def _await_events(self) -> None:
        """On a thread of its own, so that no connection stands still for one room's computation."""
        while True:
            with self._host.lock:
                self._is_awaiting = bool(self._awaiting) and self._host.is_running() and not self._host.closing
                if not self._is_awaiting:
                    return
                for ticket in list(self._awaiting):
                    self._start_computed(ticket)
            self._host.driver.sleep(EVENT_POLL_S)

    def _start_computed(self, ticket: int) -> None:
        while writes := self._awaiting.get(ticket):
            event, order = writes[0]
            try:
                if not order.memory.is_event_done(event):
                    return
            except Exception as error:
                writes.popleft()
                self.failed(order, f"waiting for its blocks to be computed: {error!r}", in_doubt=False)
            else:
                self._start(writes.popleft()[1])
        self._awaiting.pop(ticket, None)

    def _cancel(self, cancel: protocol.CancelWrites, _: Asked) -> None:
        for _event, order in self._awaiting.pop(cancel.ticket, ()):
            self.failed(order, "cancelled", in_doubt=False)
        self.transport.cancel(cancel.ticket)

    def _end_write(self, order: WriteOrder, event: Event) -> None:
        with self._host.lock:
            room = self.held.get(order.ticket)
            if room is not None and self._host.is_running():
                room._submit(event)
