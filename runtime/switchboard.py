"""Messages in and out: envelopes, heartbeats, and what never reaches a machine."""

import logging
from collections import Counter

from msgspec import Raw
from msgspec.structs import force_setattr

from ..events.codec import (
    MAX_MESSAGE_BYTES,
    PROTOCOL_VERSION,
    UNREADABLE,
    Envelope,
    EventCodec,
    decode_envelope,
    encode,
)
from ..events.event import Event, Message
from ..events.peers import address_of, incarnation_of, is_peer
from ..fsm.effects import Send
from ..fsm.engine import Asked
from ..fsm.peer.machine import PEER, Departed
from ..fsm.room.gate import TicketGate
from ..fsm.room.protocol import Find, Found
from ..fsm.room.sender import SENDER
from ..fsm.worker.worker import WORKER
from ..transports.address import split_address
from .host import NODE, Host


class Ping(Message):
    pass


class Pong(Message):
    pass


class Goodbye(Message):
    pass


class NotHere(Message):
    """A message for `peer` reached another incarnation at its address."""

    peer: str


_NODE_CODEC = EventCodec((Ping, Pong, Goodbye, NotHere, Find))
_PING, _PONG = Ping(), Pong()
_PING_BYTES = Raw(encode(_PING))
_MISDELIVERED, _NO_COORDINATOR = _EXPECTED = "for another incarnation", "for a coordinator that has not started"

_logger = logging.getLogger("kvratchet")


class Switchboard:
    def __init__(self, host: Host, *, fences: bool) -> None:
        self.dropped: Counter[str] = Counter()
        """Messages that changed nothing and left no record, by reason."""
        self._host = host
        self._engine = host.engine
        self._liveness = host.liveness
        self._gate = TicketGate(host.engine, fences=fences)
        self.listening = {name: p for name, p in host.engine.populations.items() if p.machine is not WORKER}
        host.perform(Send, self._perform_send)
        host.on_beat = self._ping

    def send(self, to: str, machine: str, key: str, message: Message, cause_seq: int = 0) -> None:
        split_address(address_of(to))
        unheard = self._liveness.is_unheard(to)
        body = Raw(encode(message))
        data = encode(Envelope(PROTOCOL_VERSION, self._host.peer, to, machine, key, body, cause_seq, unheard))
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"{type(message).__name__} takes {len(data):,} bytes; the limit is {MAX_MESSAGE_BYTES:,}")
        self._host.driver.send(to, data)

    def say_goodbye(self, peer: str) -> None:
        self.send(peer, NODE, "", Goodbye())

    def tick(self) -> None:
        self._host.tick()

    def receive(self, message: bytes) -> None:
        host = self._host
        with host.lock:
            if not host.is_running():
                return
            now = host.now()
            if why := self._dispatch(message, now):
                self.dropped[why] += 1
                if self.dropped[why] == 1 and why not in _EXPECTED:
                    _logger.warning("%s dropped a message (said once for each reason): %s", host.peer, why)
            host.settle(now)

    def _perform_send(self, send: Send, asked: Asked) -> None:
        if not isinstance(send.message, Message):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"{type(send.message).__name__} must subclass Message to be sent to another node")
        machine = send.machine if isinstance(send.machine, str) else send.machine.name
        self.send(send.to, machine, send.key, send.message, asked[3])

    def _ping(self, peers: list[str]) -> None:
        for peer in peers:
            self.send(peer, NODE, "", _PING)

    def _dispatch(self, data: bytes, now: float) -> str | None:
        """Returns why the message was dropped, if it was."""
        try:
            envelope = decode_envelope(data)
            sender = envelope.sender
            split_address(address_of(sender))
        except (*UNREADABLE, ValueError):
            return "unreadable"
        if envelope.version != PROTOCOL_VERSION:
            return "another protocol version"
        if envelope.to != self._host.peer and is_peer(envelope.to):
            if envelope.cause_seq or envelope.event == _PING_BYTES:
                self.send(sender, NODE, "", NotHere(envelope.to))
            return _MISDELIVERED
        if self._liveness.is_dead(sender):
            return "from a peer that was declared dead"
        population = self.listening.get(envelope.machine)
        if population is None and envelope.machine != NODE:
            return _NO_COORDINATOR if envelope.machine == WORKER.name else "for a machine that is not here"
        try:
            event = (_NODE_CODEC if population is None else population.machine.codec).decode(envelope.event)
        except UNREADABLE:
            return "unreadable"
        if not isinstance(event, Message):
            return "not declared as a message"

        if not envelope.unheard or type(event) is Pong:
            self._liveness.hear(sender, now)
        if population is None:
            self._answer(sender, envelope, event, now)
            return None
        force_setattr(event, "sender", sender)
        key, seq = envelope.key, envelope.cause_seq
        cause = (incarnation_of(sender), seq) if seq else None
        if population.machine is not SENDER or self._gate.admits(key, event, now, cause):
            self._engine.deliver(population, key, event, now, cause)
        return None

    def _answer(self, sender: str, envelope: Envelope, event: Event, now: float) -> None:
        if isinstance(event, Ping):
            self.send(sender, NODE, "", _PONG)
        elif isinstance(event, Find):
            self.send(sender, "receiver", envelope.key, Found(event.ticket, (self._host.peer,)))
        elif isinstance(event, Goodbye):
            self._engine.submit(PEER, sender, Departed("closed"), now)
        elif isinstance(event, NotHere) and event.peer in self._liveness.watched():
            self._engine.submit(PEER, event.peer, Departed("was replaced by another node at its address"), now)
