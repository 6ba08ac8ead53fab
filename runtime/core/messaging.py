"""Messages in and out: envelopes, heartbeats, and what never reaches a machine."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from msgspec import Raw
from msgspec.structs import force_setattr

from ...events.codec import (
    MAX_MESSAGE_BYTES,
    PROTOCOL_VERSION,
    REFUSAL,
    UNREADABLE,
    Envelope,
    EventCodec,
    Refusal,
    decode_envelope,
    decode_preamble,
    decode_refusal,
    encode,
)
from ...events.event import Event, Failure, Message
from ...events.log.store import DeposedError
from ...events.peers import address_of, incarnation_of, is_name, is_peer, name_of, node_name_of
from ...events.text import loggable
from ...fsm.effects import NODE, Send
from ...fsm.engine import Asked
from ...fsm.group.barrier_member import BARRIER_MEMBER, KNOCKING
from ...fsm.group.barrier_protocol import Knock
from ...fsm.peer.index import PeerIndex
from ...fsm.peer.machine import DEAD, PEER, RETIRED, Departed, PeerData, PeerGone, Unreachable
from ...fsm.room.join_filter import JoinFilter
from ...fsm.room.protocol import Find, Found
from ...fsm.room.rank_directory import Present, RankDirectory
from ...fsm.room.receiver import RECEIVER
from ...fsm.room.sender import SENDER
from ...fsm.room.sharding import RankLayout
from ...fsm.serving.attempt import ATTEMPT
from ...fsm.serving.registration import REGISTRATION
from ...fsm.serving.request import REQUEST
from ...fsm.serving.router import ROUTER
from ...fsm.serving.router_protocol import Book, Standing
from ...fsm.serving.router_request import ROUTER_REQUEST
from ...fsm.serving.unlogged_messages import COORDINATOR_KEY, UNLOGGED_MESSAGES, CacheWanted, Probe, WorkerList
from ...fsm.serving.worker import WORKER
from ...fsm.serving.worker_protocol import Leave
from ...fsm.table import Entity
from ...transports.address import split_address
from ...transports.plugin import LATE_FRAME
from ..groups.barrier_registry import Doors
from .host import Host
from .names import MEMBER_MACHINES, Finder


class Ping(Message):
    beat: int


class Pong(Message):
    beat: int
    """That of the ping which it answers."""


class Goodbye(Message):
    pass


class NotHere(Message):
    """A message for `peer` reached another incarnation at its address."""

    peer: str


class Outranked(Message):
    """To a leader: we have heard from its successor."""

    office: str
    epoch: int


class Handshake(Message):
    """From one transport to another."""

    data: bytes


@dataclass(slots=True)
class _Outage:
    """A run of failures to connect to one peer."""

    since: float
    times_heard: int = 0
    """How often the peer was heard between two of the failures."""
    was_heard: bool = False
    """Whether it has been heard since the last one."""


_FOR_LISTENERS = (Handshake, *UNLOGGED_MESSAGES)
_NODE_CODEC = EventCodec((Ping, Pong, Goodbye, NotHere, Outranked, Find, Present, Knock, *_FOR_LISTENERS))
_HEARTBEATS = (Ping, Pong, Present)
_COORDINATORS = (WORKER.name, ROUTER.name, REQUEST.name, ATTEMPT.name)
_FROM_AN_OFFICE = (Ping, Probe, CacheWanted, WorkerList)
"""A ping too, since that is how a worker learns where the office has moved."""
_MISDELIVERED, _NO_COORDINATOR = "for another incarnation", "for a coordinator that has not started"
_DEPOSED = "from a deposed leader"
_EXPECTED = (_MISDELIVERED, _NO_COORDINATOR, _DEPOSED, LATE_FRAME)
_PEERS_REMEMBERED = 4096
_HEARD_BUT_UNREACHED = 2
"""When a partition heals we may hear a peer once before our next attempt to connect to it, but not twice."""
_SHORTAGE_LOGGED_EVERY_S = 60

T = TypeVar("T")

_logger = logging.getLogger("kvratchet")


class Switchboard:
    def __init__(self, host: Host, finder: Finder, place: RankLayout, leader: str | None, *, drains: bool) -> None:
        self.finder = finder
        self.dropped: Counter[str] = Counter()
        """Messages that changed nothing and left no record, by reason."""
        self._host = host
        self._engine = host.engine
        self._liveness = host.liveness
        self._gate = JoinFilter(host.engine, drains=drains)
        self._listening = {name: p for name, p in host.engine.stores.items() if name not in _COORDINATORS}
        self.listeners: dict[str, Callable[[Message, float], None]] = {}
        """Who takes hints, by key."""
        self.doors = Doors(host.engine, self.send)
        self._leader = leader
        self._present = Present(place)
        self._roster = RankDirectory(host.peer, place, leader, host.timeouts.suspect)
        self._refusals_logged: dict[str, str] = {}
        self._seekers = (
            PeerIndex(host.engine, RECEIVER, lambda room: () if room.data.sources else (room.data.address,)),
            PeerIndex(host.engine, BARRIER_MEMBER, lambda seat: (seat.data.address,) if seat.state == KNOCKING else ()),
        )
        """The entities that know only an address or a name, and no peer yet."""
        self._gone: dict[str, None] = {}
        """The latest peers that have left or been retired, until they are heard again."""
        self._unreached: dict[str, _Outage] = {}
        self._shortage_logged_at = -math.inf
        self._probed: dict[str, str] = {}
        """The peers that are being probed, each with where its messages go."""
        host.engine.watch(PEER, self._forget_if_gone)
        host.liveness.always_beats = leader is not None
        host.perform(Send, self._perform_send)
        host.on_beat = self._ping

    def send(self, to: str, machine: str, key: str, message: Message, cause_seq: int = 0, office: str = "") -> None:
        if "," in to and not is_peer(to):
            for one in to.split(","):
                self.send(one, machine, key, message, cause_seq, office)
            return
        host, route, unheard = self._host, self.finder.route(to), self._liveness.is_unheard(to)
        if (
            host.office
            and host.load_tracker is not None
            and (machine in MEMBER_MACHINES or isinstance(message, _FROM_AN_OFFICE))
        ):
            office = host.office
        body, epoch = encode(message), host.epoch if office else 0
        data = encode(
            Envelope(PROTOCOL_VERSION, host.peer, to, machine, key, Raw(body), cause_seq, unheard, office, epoch)
        )
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"{type(message).__name__} takes {len(data):,} bytes; the limit is {MAX_MESSAGE_BYTES:,}")
        if route is None:
            return
        if type(message) in _HEARTBEATS:  # Only the latest of each kind is worth sending.
            host.driver.send(route, data, hash((to, office, type(message))), is_heartbeat=True)
        else:
            is_gone = to in self._gone and not self._liveness.is_watched(to)
            host.driver.send(route, data, hash((to, office, machine, key, cause_seq, body)), is_gone=is_gone)

    def hint(self, to: str, key: str, message: Message) -> None:
        self.send(to, NODE, key, message)

    def serve_as_coordinator(self, listener: Callable[[Message, float], None]) -> None:
        self._listening = self._engine.stores
        self.listeners[COORDINATOR_KEY] = listener

    def say_goodbye(self, peer: str) -> None:
        self.send(peer, NODE, "", Goodbye())

    def tick(self) -> None:
        """Runs the node's timers. Around a beat it also reads and renews the probes, without the node's lock."""
        host, liveness, beats = self._host, self._liveness, self._liveness.beats
        # A probe needs most of a beat, or a handshake that is still under way would look like a busy peer.
        if self._probed and host.driver.now() >= liveness.next_beat - host.timeouts.heartbeat / 4:
            busy = set(host.driver.busy_peers())
            with host.lock:
                for peer, route in self._probed.items():
                    if route in busy:
                        liveness.note_busy(peer)
        host.tick()
        if liveness.beats != beats:
            with host.lock:
                self._probed = {peer: self.finder.route(peer) or peer for peer in liveness.to_probe()}
            host.driver.probe(list(self._probed.values()))

    def receive(self, message: bytes) -> None:
        host = self._host
        with host.lock:
            if not host.is_running():
                return
            now = host.now()
            if why := self._dispatch(message, now):
                self.drop(why)
            host.settle(now)

    def drop(self, why: str, times: int = 1) -> None:
        if why not in self.dropped and why not in _EXPECTED:
            _logger.warning("%s dropped input (said once for each reason): %s", self._host.peer, why)
        self.dropped[why] += times

    def handshakes_failed(self, connections: int) -> None:
        with self._host.lock:
            self.drop("a control connection failed its handshake", connections)

    def ran_short(self, why: str) -> None:
        now = self._host.driver.now()
        if now - self._shortage_logged_at >= _SHORTAGE_LOGGED_EVERY_S:
            self._shortage_logged_at = now
            _logger.error("%s: %s", self._host.peer, why)

    def refused(self, to: str, why: str) -> None:
        """Fails what waits for that peer or address now, rather than at its deadline."""
        host = self._host
        with host.lock:
            if not host.is_running():
                return
            failure = Failure("unreachable", loggable(f"cannot talk to {to}: {why}"), to)
            if self._refusals_logged.get(to) != why:
                _remember(self._refusals_logged, to, why)
                _logger.error("%s %s", host.peer, failure.message)
            if self._liveness.is_watched(to):
                host.submit(PEER, to, Unreachable(failure))
            targets = (to, *self.finder.names_at(to))
            for index in self._seekers:
                for entity in index.entities(targets):
                    host.submit(index.store.machine, entity.key, PeerGone(failure))

    def unreached(self, peers: list[tuple[str, float]]) -> None:
        """Logs an error for a peer whose messages keep arriving while we cannot connect to it."""
        for peer, since in peers:
            with self._host.lock:
                outage = self._unreached.get(peer)
                if outage is None or outage.since != since:
                    _remember(self._unreached, peer, outage := _Outage(since))
                was_heard, outage.was_heard = outage.was_heard, False
                outage.times_heard += was_heard
            if was_heard and outage.times_heard == _HEARD_BUT_UNREACHED:
                _logger.error(
                    "%s hears %s but cannot connect to it; check its advertise=, and that its port is open to us",
                    self._host.peer,
                    loggable(peer),
                )

    def hung_up(self, peers: list[str]) -> None:
        host = self._host
        with host.lock:
            if host.is_running():
                now = host.now()
                self._liveness.hang_up(peers, now)
                host.settle(now)

    def _forget_if_gone(self, before: Entity[PeerData], after: Entity[PeerData]) -> None:
        if after.state in (RETIRED, DEAD) and after.state != before.state:
            _remember(self._gone, after.key, None)
            self._unreached.pop(after.key, None)
            self._host.driver.forget(after.key)

    def _perform_send(self, send: Send, asked: Asked) -> None:
        if not isinstance(send.message, Message):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"{type(send.message).__name__} must subclass Message to be sent to another node")
        machine = send.machine if isinstance(send.machine, str) else send.machine.name
        self.send(send.to, machine, send.key, send.message, asked[3])

    def _ping(self, peers: list[str]) -> None:
        for peer in peers:
            self.send(peer, NODE, "", Ping(self._liveness.beats))
        if self._leader is not None:
            self.send(self._leader, NODE, "", self._present)

    def _refuse(self, sender: str, dialled: str, why: str) -> None:
        refusal = encode(Refusal(REFUSAL, self._host.peer, dialled, why))
        self._host.driver.send(sender, refusal, hash(refusal))

    def _dispatch_foreign(self, data: bytes) -> str | None:
        """What is not an envelope of our version."""
        try:
            preamble = decode_preamble(data)
            _check_peer(preamble.sender)
            why = decode_refusal(data).why if preamble.version == REFUSAL else None
        except (*UNREADABLE, ValueError):
            return "unreadable"
        if why is not None:
            self.refused(preamble.to, why)
            return None
        if preamble.version == PROTOCOL_VERSION:
            return "unreadable"
        why = f"it speaks protocol {PROTOCOL_VERSION} and we speak {preamble.version}; upgrade the older kvratchet"
        self._refuse(preamble.sender, preamble.to, why)
        return "another protocol version"

    def _dispatch(self, data: bytes, now: float) -> str | None:
        """Returns why the message was dropped, if it was."""
        if len(data) > MAX_MESSAGE_BYTES:
            return "too large"
        try:
            envelope = decode_envelope(data)
            sender = envelope.office or envelope.sender
            _check_peer(sender)
            if envelope.epoch:
                _check_peer(envelope.sender)
        except (*UNREADABLE, ValueError):
            return self._dispatch_foreign(data)
        if envelope.version != PROTOCOL_VERSION:
            return self._dispatch_foreign(data)
        if envelope.to == self._host.office:
            if self._host.load_tracker is None:  # so that one that is never started is retired
                return _NO_COORDINATOR
        elif envelope.to != self._host.peer:
            if is_peer(envelope.to):
                if envelope.cause_seq or _is_ping(envelope):
                    self.send(envelope.sender, NODE, "", NotHere(envelope.to))
                return _MISDELIVERED
            if is_name(envelope.to) and envelope.to != node_name_of(self._host.peer):
                return _MISDELIVERED
        if envelope.office and not self.finder.admits(sender, envelope.epoch, envelope.sender, now):
            self.send(envelope.sender, NODE, "", Outranked(sender, self.finder.epoch_of(sender)))
            return _DEPOSED
        if self._liveness.is_dead(sender):
            return "from a peer that was declared dead"
        store = self._listening.get(envelope.machine)
        if store is None and envelope.machine != NODE:
            return _NO_COORDINATOR if envelope.machine in _COORDINATORS else "for a machine that is not here"
        try:
            event = (_NODE_CODEC if store is None else store.machine.codec).decode(envelope.event)
            for source in event.sources if type(event) is Found else ():
                _check_peer(source.peer)
        except (*UNREADABLE, ValueError):
            return "unreadable"
        if not isinstance(event, Message):
            return "not declared as a message"

        self._gone.pop(sender, None)
        if sender in self._unreached:
            self._unreached[sender].was_heard = True
        if not envelope.unheard or type(event) is Pong:
            self._hear(sender, envelope, event, now)
        if store is None:
            return self._answer(sender, envelope, event, now)
        force_setattr(event, "sender", sender)
        key, seq = envelope.key, envelope.cause_seq
        cause = (incarnation_of(envelope.sender), seq) if seq else None
        if type(event) is Book and self._refuses_bookings(now) and not self._engine.get(REQUEST, event.request):
            # Not a record, or what cannot be written would go on growing.
            failure = Failure("log_failed", loggable(self._host.log_writer.error), self._host.peer)
            self.send(sender, ROUTER_REQUEST.name, event.request, Standing(1, "failed", failure=failure))
        elif store.machine is not SENDER or self._gate.admits(key, event, now, cause):
            self._engine.deliver(store, key, event, now, cause)
        return None

    def _hear(self, sender: str, envelope: Envelope, event: Message, now: float) -> None:
        liveness = self._liveness
        if liveness.doubts(sender, event.beat if type(event) is Pong else None):
            self.send(sender, NODE, "", Ping(liveness.beats))
            return
        liveness.hear(sender, now)
        if envelope.office:
            liveness.hear(envelope.sender, now)

    def _refuses_bookings(self, now: float) -> bool:
        """A shared log's short outage is waited out: the database comes back, or a standby takes over."""
        host = self._host
        is_brief = host.epoch and host.durable and now < host.log_failing_since + 2 * host.timeouts.lease
        return host.log_writer.error is not None and not is_brief

    def _answer(self, sender: str, envelope: Envelope, event: Event, now: float) -> str | None:
        if isinstance(event, Ping):
            office = envelope.to if envelope.to == self._host.office else ""
            self.send(sender, NODE, "", Pong(event.beat), office=office)
        elif isinstance(event, Find):
            self.send(sender, "receiver", envelope.key, self._roster.find(event, now))
        elif isinstance(event, Knock):
            self.doors.knock(envelope.key, sender, event.seat)
        elif isinstance(event, Present):
            if why := self._roster.enter(sender, event.place, now):
                self._refuse(sender, envelope.to, why)
                return "from a rank of another node"
        elif isinstance(event, Goodbye):
            self._engine.submit(PEER, sender, Departed("closed"), now)
        elif isinstance(event, NotHere) and self._liveness.is_watched(event.peer):
            # An office with an epoch may move on, whatever stranger has taken its last address.
            if not self.finder.epoch_of(event.peer) or name_of(sender) == name_of(event.peer):
                self._engine.submit(PEER, event.peer, Departed("was replaced by another node at its address"), now)
        elif isinstance(event, Outranked) and event.office == self._host.office and event.epoch >= self._host.epoch:
            self._host.depose(DeposedError(f"{name_of(sender)} has heard from a leader with epoch {event.epoch}"))
        elif isinstance(event, Probe) and event.registration not in self._engine.store(REGISTRATION).open:
            self.send(sender, event.machine, event.registration, Leave())
        elif isinstance(event, _FOR_LISTENERS) and (listener := self.listeners.get(envelope.key)):
            force_setattr(event, "sender", sender)
            listener(event, now)
        return None


def _remember(by_peer: dict[str, T], peer: str, value: T) -> None:
    """Sets an entry, and drops the oldest if there are too many."""
    by_peer[peer] = value
    if len(by_peer) > _PEERS_REMEMBERED:
        del by_peer[next(iter(by_peer))]


def _is_ping(envelope: Envelope) -> bool:
    try:
        return envelope.machine == NODE and type(_NODE_CODEC.decode(envelope.event)) is Ping
    except UNREADABLE:
        return False


def _check_peer(peer: str) -> None:
    split_address(address_of(peer))
    if not is_peer(peer):
        raise ValueError(f"{peer!r} is not a peer id")
