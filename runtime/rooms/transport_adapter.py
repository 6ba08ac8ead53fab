"""Joins the room machines to the transport plugin."""

import math
from collections import Counter, deque
from typing import Any

from ...events.codec import Envelope
from ...events.event import Event, Failure, Message
from ...events.text import loggable
from ...fsm.engine import PendingEffect
from ...fsm.room.hold import HOLD, Fenced
from ...fsm.room.protocol import TRANSFERRING, Announce, CancelWrites, Fence, Revoke, Write, hold_key
from ...fsm.room.receiver import RECEIVER
from ...fsm.room.receiver_data import BlocksNamed
from ...fsm.room.sender import SENDER, announce_writing
from ...fsm.room.sender_data import SenderData, WriteFailed, Written
from ...fsm.room.status import Status
from ...fsm.table import Effect, Entity
from ...transports.plugin import EVENT_POLL_S, LATE_FRAME, REVOKED, WriteOrder
from ..core import Messenger
from ..core.service import EffectHandler
from .room_impl import RoomTable


class Handshake(Message, omit_defaults=True):
    """Bytes that one node's transport sends to another's over the control channel."""

    data: bytes


class TransportAdapter:
    """Turns the rooms' effects into calls of the transport. As its `Listener`, it turns its reports into events."""

    def __init__(self, table: RoomTable, messenger: Messenger) -> None:
        self.sent_bytes: Counter[str] = Counter()
        """By pool, the bytes that have landed at peers."""
        self.effect_handlers: dict[type[Effect], EffectHandler] = {
            Write: self._write,
            Announce: self._announce,
            CancelWrites: self._cancel,
            Revoke: lambda revoke, _: self._is_closed or self._transport.revoke(revoke.ticket),
            Fence: lambda fence, _: self._is_closed or self._transport.fence(fence.ticket, fence.writers),
        }
        self._host, self._transport, self.held = table.host, table.transport, table.held
        self._messenger, self._delayed_grants = messenger, table.delayed_grants
        table.poll_events = self._start_polling_events
        self._uncomputed: dict[int, deque[tuple[Any, WriteOrder]]] = {}
        """By ticket, the writes whose blocks are still being computed, each with the CUDA event that it waits for."""
        self._last_to_leave_at_once = 0
        """The ticket of the latest write whose bytes all left within the call that began it."""
        self._is_polling_events = self._is_closed = False
        self._host.engine.store(SENDER).time_left = self._time_left

    def close(self) -> None:
        """Close the transport, which gets no call after that one."""
        with self._host.lock:
            self._is_closed = True
        if self._host.driver.address:  # A node without sockets never starts its transport.
            self._transport.close()

    # From the transport

    def tell(self, peer: str, message: bytes) -> None:
        with self._host.lock:
            if not self._host.is_closed:
                self._messenger.send_unlogged(peer, Handshake(message))
                self._host.driver.flush_sends()

    def landed(self, order: WriteOrder) -> None:
        size = len(order.blocks) * order.memory.geometry.bytes_per_block(order.source)
        with self._host.lock:
            self.sent_bytes[order.memory.name] += size
            self._end_write(order, Written(order.number))

    def failed(self, order: WriteOrder, why: str, *, in_doubt: bool) -> None:
        failure = Failure("aborted" if why == REVOKED else "write_failed", loggable(why), order.peer)
        with self._host.lock:
            self._end_write(order, WriteFailed(order.number, failure, bool(in_doubt)))

    def fenced(self, ticket: int) -> None:
        if ticket not in self.held:  # This is so after every success, so it is worth checking without the lock.
            return
        with self._host.lock:
            room = self.held.get(ticket)
            if room is not None and self._host.is_running():
                self._host.submit(HOLD, hold_key(room.key, ticket), Fenced())

    def dropped(self, why: str) -> None:
        with self._host.lock:
            self._messenger.connection_log.drop(why, is_routine=why == LATE_FRAME)

    def _end_write(self, order: WriteOrder, event: Event) -> None:
        room = self.held.get(order.ticket)
        if room is not None and self._host.is_running():
            room.submit(event)

    # To the transport

    def hear(self, handshake: Handshake, envelope: Envelope, now: float) -> None:
        try:
            if not self._is_closed:
                self._transport.hear(handshake.sender, handshake.data)
        except Exception:
            self._messenger.connection_log.drop("a message that the transport could not read")

    def _write(self, write: Write, _: PendingEffect) -> None:
        room = self.held.get(write.ticket)
        if room is None or self._is_closed:
            return
        memory = room.pools[write.pool].memory
        assert memory is not None
        order = WriteOrder(
            write.ticket, write.number, write.peer, write.grant, memory, write.blocks, write.source,
            write.pool, write.offset, write.target,
        )  # fmt: skip
        if (event := room.ready_events[write.chunk][write.pool]) is None:
            self._start(order)
            return
        self._uncomputed.setdefault(write.ticket, deque()).append((event, order))
        self._start_polling_events()

    def _announce(self, send: Announce, pending: PendingEffect) -> None:
        room = self.held.get(send.ticket) if send.ticket == self._last_to_leave_at_once else None
        if not (room and room.entity.data.last and room.entity.data.writes_issued == 1):
            self._messenger.send(send.to, RECEIVER.name, send.key, send.message, pending.seq)

    def _start(self, order: WriteOrder) -> None:
        try:
            if self._transport.write(order) is True:
                self._last_to_leave_at_once = order.ticket
        except Exception as error:
            self.failed(order, f"the transport refused the write: {error!r}", in_doubt=True)

    def _cancel(self, cancel: CancelWrites, _: PendingEffect) -> None:
        if not self._is_closed:
            for _event, order in self._uncomputed.pop(cancel.ticket, ()):
                self.failed(order, "cancelled", in_doubt=False)
            self._transport.cancel(cancel.ticket)

    def _start_polling_events(self) -> None:
        if not self._is_polling_events:
            self._is_polling_events = True
            self._host.driver.run_in_background(self._poll_events)

    def _poll_events(self) -> None:
        """Start each write and grant once the GPU is done with its blocks. It has a thread, so nothing else waits."""
        host = self._host
        while True:
            with host.lock:
                has_work = bool(self._uncomputed or self._delayed_grants)
                self._is_polling_events = has_work and host.is_running() and not host.is_closing
                if not self._is_polling_events:
                    return
                for ticket in list(self._uncomputed):
                    self._start_computed(ticket)
                for ticket in list(self._delayed_grants):
                    self._grant_if_unused(ticket)
            host.driver.sleep(EVENT_POLL_S)

    def _grant_if_unused(self, ticket: int) -> None:
        room, delayed = self.held.get(ticket), self._delayed_grants.pop(ticket, None)
        if room is None or delayed is None or room.status is Status.FAILED:
            return
        try:
            pools = zip(room.pools, delayed.events, strict=True)
            if all(event is None or (pool.memory and pool.memory.is_event_done(event)) for pool, event in pools):
                room.submit(BlocksNamed(room.grant(delayed.indices, delayed.ranges)))
            else:
                self._delayed_grants[ticket] = delayed
        except Exception as error:
            room.abort(loggable(f"its blocks could not be opened for writing: {error!r}"))

    def _start_computed(self, ticket: int) -> None:
        while writes := self._uncomputed.get(ticket):
            event, order = writes[0]
            try:
                if not order.memory.is_event_done(event):
                    return
            except Exception as error:
                writes.popleft()
                self.failed(order, f"waiting for its blocks to be computed: {error!r}", in_doubt=False)
            else:
                self._start(writes.popleft()[1])
        self._uncomputed.pop(ticket, None)

    def _time_left(self, room: Entity[SenderData], deadline_s: float) -> float:
        """Return how much longer a sender whose deadline has come may go on.

        The `progress` deadline counts only the time in which no byte has moved to a peer that the room writes to.
        """
        if room.state != TRANSFERRING or self._is_closed:
            return 0
        unstarted = {order.number for _, order in self._uncomputed.get(room.data.ticket, ())}
        peers = {write.peer for write in room.data.all_writes() if write.number not in unstarted}
        # A peer that holds the GIL cannot read, so it does not count as idle. `Timeouts.busy` limits that wait.
        is_busy = self._host.liveness.is_busy
        try:
            idle_s = [0 if is_busy(peer) else self._transport.idle_s(peer, room.data.ticket) for peer in peers]
            left_s = deadline_s - max(idle_s, default=math.inf)
        except Exception:  # A plugin's fault must not leave the room without a deadline.
            return 0
        if left_s > 0:  # Tell the receivers that the room is still moving, which restarts their deadlines too.
            sends = announce_writing(room)
            self._host.engine.effects.extend(PendingEffect(send, SENDER.name, room.key, room.seq) for send in sends)
        return left_s
