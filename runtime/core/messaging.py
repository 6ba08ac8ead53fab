"""Sends control messages, and checks and dispatches those that arrive."""

from functools import lru_cache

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
    check_sendable,
    decode_envelope,
    decode_preamble,
    decode_refusal,
    encode,
)
from ...events.event import Failure, Message
from ...events.peers import address_of, incarnation_of, is_name, is_peer, name_of, node_name_of
from ...events.text import loggable
from ...fsm.effects import NODE, Send
from ...fsm.engine import PendingEffect
from ...fsm.peer.index import PeerIndex
from ...fsm.peer.machine import DEAD, PEER, RETIRED, Departed, PeerData, PeerGone, Unreachable
from ...fsm.table import Entity
from ...transports.address import split_address
from .connection_log import ConnectionLog, remember
from .host import Host
from .names import NameResolver
from .service import Service

_MISDELIVERED = "for another incarnation"


class Ping(Message, omit_defaults=True):
    """Asks a peer for a sign of life. `beat` is the number of the sender's heartbeat."""

    beat: int


class Pong(Message, omit_defaults=True):
    """Answers the `Ping` that had this `beat`."""

    beat: int


class Goodbye(Message, omit_defaults=True):
    """Says that the sender's node is closing."""


class NotHere(Message, omit_defaults=True):
    """Says that a message for `peer` reached another incarnation at its address."""

    peer: str


class StableIds:
    """The peer ids that outlast a node's incarnations.

    Peers treat a stable id as one peer, so their work with it survives a restart or a failover of the node behind it.
    This base class has no such ids. A service that needs them sets `Messenger.stable_ids` to a subclass.
    """

    def __init__(self) -> None:
        self.own = ""
        """The stable id that this node has, if any."""
        self.holders: dict[str, str] = {}
        """For each stable id that can move to another node, the peer that has it now."""

    def id_to_send_as(self, machine: str, message: Message) -> str:
        """Return `own` if the node should send this message under its stable id, and otherwise an empty string."""
        return ""

    def reason_to_drop(self, envelope: Envelope, now: float) -> str | None:
        """Return why an arriving message must be dropped, or None to go on with it."""
        return None


class Messenger(Service):
    """A node's control messages. It also takes the driver's callbacks, as `DriverCallbacks` describes them."""

    def __init__(self, host: Host, names: NameResolver) -> None:
        super().__init__()
        self.names = names
        self.stable_ids = StableIds()
        self.connection_log = ConnectionLog(host.peer)
        self.effect_handlers = {Send: self._send_effect}
        self.message_handlers = {
            Ping: self._answer_ping,
            Pong: lambda pong, envelope, now: None,  # `_note_heard` has already done all that it is for.
            Goodbye: self._note_goodbye,
            NotHere: self._note_replaced,
        }
        self._host = host
        self._engine = host.engine
        self._liveness = host.liveness
        self._gone: dict[str, None] = {}
        """The latest peers that have left or been retired, until they are heard again."""
        self._probed: dict[str, str] = {}
        """The peers that are being probed, each with where its messages go."""
        host.engine.watch(PEER, self._forget_if_gone)

    def listen(self) -> None:
        """Collect the tables of all services, and start the driver."""
        services, engine = self._host.services.values(), self._engine
        self._handlers = {kind: handler for s in services for kind, handler in s.message_handlers.items()}
        self._filters = {machine.name: check for s in services for machine, check in s.message_filters.items()}
        self._by_address = [PeerIndex(engine, *entry) for s in services for entry in s.pending_addresses.items()]
        self._node_codec = EventCodec(self._handlers)
        self._host.driver.start(self)

    def heartbeat(self) -> None:
        self.ping(self._liveness.to_ping())

    # Sending

    def send(
        self,
        to: str,
        machine: str,
        key: str,
        message: Message,
        cause_seq: int = 0,
        *,
        stable_id: str = "",
        is_heartbeat: bool = False,
    ) -> None:
        """Queue a message for a peer, an address, a name, or several addresses with commas between them.

        `cause_seq` is the record that led to it. A heartbeat goes ahead of other messages, and replaces any of its
        type that still waits.
        """
        if "," in to and not is_peer(to):
            for one in to.split(","):
                self.send(one, machine, key, message, cause_seq, stable_id=stable_id, is_heartbeat=is_heartbeat)
            return
        host, ids, unheard = self._host, self.stable_ids, self._liveness.is_unheard(to)
        route = ids.holders.get(to) or self.names.resolve(to)
        if ids.own and not stable_id:
            stable_id = ids.id_to_send_as(machine, message)
        body, epoch = encode(message), host.epoch if stable_id else 0
        data = encode(
            Envelope(PROTOCOL_VERSION, host.peer, to, machine, key, Raw(body), cause_seq, unheard, stable_id, epoch)
        )
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"{type(message).__name__} takes {len(data):,} bytes; the limit is {MAX_MESSAGE_BYTES:,}")
        if route is None:  # No node has that name yet. Whatever matters is sent again.
            return
        if is_heartbeat:
            host.driver.send(route, data, hash((to, stable_id, type(message))), is_heartbeat=True)
        else:
            is_gone = to in self._gone and not self._liveness.is_watched(to)
            identity = hash((to, stable_id, machine, key, cause_seq, body))
            host.driver.send(route, data, identity, is_gone=is_gone)

    def send_unlogged(self, to: str, message: Message, key: str = "") -> None:
        """Queue a message for one of the `message_handlers` of another node, which finds `key` in the envelope."""
        self.send(to, NODE, key, message)

    def ping(self, peers: list[str]) -> None:
        for peer in peers:
            self.send(peer, NODE, "", Ping(self._liveness.beats), is_heartbeat=True)

    def refuse(self, sender: str, dialled: str, why: str) -> None:
        """Tell a peer that we will not talk to it. Every version of the protocol can read this answer."""
        refusal = encode(Refusal(REFUSAL, self._host.peer, dialled, why))
        self._host.driver.send(sender, refusal, hash(refusal))

    def _send_effect(self, send: Send, pending: PendingEffect) -> None:
        if not isinstance(send.message, Message):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"{type(send.message).__name__} must subclass Message to be sent to another node")
        if not self._engine.stores[pending.machine].machine.is_built_in:
            # Fail a user's entity now, because the recipient would drop a message that it cannot decode.
            check_sendable(f"the key {send.key!r}", send.key, str)
            check_sendable(type(send.message).__name__, send.message, type(send.message))
        machine = send.machine if isinstance(send.machine, str) else send.machine.name
        self.send(send.to, machine, send.key, send.message, pending.seq)

    # The driver's callbacks

    def tick(self) -> None:
        """Run the host's timers. Around each heartbeat, also read and renew the probes of silent peers."""
        host, liveness, beats = self._host, self._liveness, self._liveness.beats
        # A probe needs most of a heartbeat, or a handshake that is still under way would look like a busy peer.
        if self._probed and host.driver.now() >= liveness.next_beat - host.timeouts.heartbeat / 4:
            busy = set(host.driver.busy_peers())
            with host.lock:
                for peer, route in self._probed.items():
                    if route in busy:
                        liveness.note_busy(peer)
        host.tick()
        if liveness.beats != beats:
            with host.lock:
                holders = self.stable_ids.holders
                self._probed = {p: holders.get(p) or self.names.resolve(p) or p for p in liveness.to_probe()}
            host.driver.probe(list(self._probed.values()))

    def receive(self, message: bytes, more_follow: bool = False) -> None:
        host = self._host
        with host.lock:
            if host.is_running():
                now = host.now()
                if envelope := self._open_envelope(message, now):
                    self._dispatch(envelope, now)
                host.finish_step(now, may_flush=not more_follow)

    def end_turn(self) -> None:
        host = self._host
        with host.lock:
            if host.is_running():
                host.finish_step(host.now())

    def refused(self, to: str, why: str) -> None:
        """Fail what waits for that peer or address now, and not at its deadline."""
        host = self._host
        with host.lock:
            if not host.is_running():
                return
            failure = Failure("unreachable", loggable(f"cannot talk to {to}: {why}"), to)
            self.connection_log.refused(to, failure.message)
            if self._liveness.is_watched(to):
                host.submit(PEER, to, Unreachable(failure))
            for index in self._by_address:
                for entity in index.entities((to, *self.names.names_at(to))):
                    host.submit(index.store.machine, entity.key, PeerGone(failure))

    def connections_lost(self, peers: list[str]) -> None:
        with self._host.lock:
            if self._host.is_running():
                with self._host.step() as step:
                    self._liveness.hang_up(peers, step.now)

    def connects_failed(self, peers: list[tuple[str, float]]) -> None:
        with self._host.lock:
            one_way = [peer for peer, since in peers if self.connection_log.note_failed_connect(peer, since)]
        for peer in one_way:
            self.connection_log.report_one_way_link(peer)

    def handshakes_failed(self, connections: int) -> None:
        with self._host.lock:
            self.connection_log.drop("a control connection failed its handshake", connections)

    def low_on_descriptors(self, why: str) -> None:
        self.connection_log.report_shortage(why, self._host.driver.now())

    # Receiving

    def _open_envelope(self, data: bytes, now: float) -> Envelope | None:
        """Return the envelope if it is readable and is meant for this node. Otherwise drop it."""
        if len(data) > MAX_MESSAGE_BYTES:
            return self.connection_log.drop("too large")
        try:
            envelope = decode_envelope(data)
            check_peer(envelope.stable_id or envelope.sender)
            if envelope.epoch:
                check_peer(envelope.sender)
        except (*UNREADABLE, ValueError):
            return self._handle_other_version(data)
        if envelope.version != PROTOCOL_VERSION:
            return self._handle_other_version(data)
        if (to := envelope.to) != self._host.peer and to != self.stable_ids.own:
            if is_peer(to) and (envelope.cause_seq or self._is_ping(envelope)):
                self.send_unlogged(envelope.sender, NotHere(to))
            if is_peer(to) or (is_name(to) and to != node_name_of(self._host.peer)):
                return self.connection_log.drop(_MISDELIVERED, is_routine=True)
        if why := self.stable_ids.reason_to_drop(envelope, now):
            return self.connection_log.drop(why, is_routine=True)
        return envelope

    def _dispatch(self, envelope: Envelope, now: float) -> None:
        """Decode the message, and give it to its entity, or to a service if it is for the node."""
        sender, machine = envelope.stable_id or envelope.sender, envelope.machine
        if self._liveness.is_dead(sender):
            return self.connection_log.drop("from a peer that was declared dead")
        store = self._engine.stores.get(machine)
        if store is None and machine != NODE:
            return self.connection_log.drop("for a machine that is not here")
        try:
            message = (self._node_codec if store is None else store.machine.codec).decode(envelope.event)
        except (*UNREADABLE, ValueError):
            return self.connection_log.drop("unreadable")
        if not isinstance(message, Message):
            return self.connection_log.drop("not declared as a message")
        force_setattr(message, "sender", sender)
        self._note_heard(message, envelope, now)
        cause = (incarnation_of(envelope.sender), envelope.cause_seq) if envelope.cause_seq else None
        if store is None:
            self._handlers[type(message)](message, envelope, now)
        elif machine not in self._filters or self._filters[machine](envelope.key, message, now, cause):
            self._engine.submit(machine, envelope.key, message, now, cause, is_decoded=True)
        return None

    def _note_heard(self, message: Message, envelope: Envelope, now: float) -> None:
        """Count a message as a sign of life, unless it shows only that one direction of the link works."""
        sender, liveness = message.sender, self._liveness
        if sender in self._gone:
            del self._gone[sender]
        if sender in self.connection_log.outages:
            self.connection_log.outages[sender].was_heard = True
        if envelope.unheard and type(message) is not Pong:
            return
        if liveness.needs_fresh_pong(sender, message.beat if type(message) is Pong else None):
            self.ping([sender])
            return
        liveness.hear(sender, now)
        if envelope.stable_id:
            liveness.hear(envelope.sender, now)

    def _handle_other_version(self, data: bytes) -> None:
        """Handle what is not an envelope of our version: a refusal, a message of another version, or noise."""
        try:
            preamble = decode_preamble(data)
            check_peer(preamble.sender)
            why = decode_refusal(data).why if preamble.version == REFUSAL else None
        except (*UNREADABLE, ValueError):
            return self.connection_log.drop("unreadable")
        if why is not None:
            return self.refused(preamble.to, why)
        if preamble.version == PROTOCOL_VERSION:
            return self.connection_log.drop("unreadable")
        why = f"it speaks protocol {PROTOCOL_VERSION} and we speak {preamble.version}; upgrade the older kvratchet"
        self.refuse(preamble.sender, preamble.to, why)
        return self.connection_log.drop("another protocol version")

    def _is_ping(self, envelope: Envelope) -> bool:
        try:
            return envelope.machine == NODE and type(self._node_codec.decode(envelope.event)) is Ping
        except UNREADABLE:
            return False

    def _answer_ping(self, ping: Ping, envelope: Envelope, now: float) -> None:
        stable_id = envelope.to if envelope.to == self.stable_ids.own else ""
        self.send(ping.sender, NODE, "", Pong(ping.beat), stable_id=stable_id, is_heartbeat=True)

    def _note_goodbye(self, goodbye: Goodbye, _: Envelope, now: float) -> None:
        self._engine.submit(PEER, goodbye.sender, Departed("closed"), now)

    def _note_replaced(self, message: NotHere, _: Envelope, now: float) -> None:
        # A stable id that can move is not gone just because an unrelated node has taken its last address.
        may_move = message.peer in self.stable_ids.holders and name_of(message.sender) != name_of(message.peer)
        if self._liveness.is_watched(message.peer) and not may_move:
            self._engine.submit(PEER, message.peer, Departed("was replaced by another node at its address"), now)

    def _forget_if_gone(self, before: Entity[PeerData], after: Entity[PeerData]) -> None:
        if after.state in (RETIRED, DEAD) and after.state != before.state:
            remember(self._gone, after.key, None)
            self.connection_log.outages.pop(after.key, None)
            self._host.driver.forget(after.key)


@lru_cache(maxsize=4096)
def check_peer(peer: str) -> None:
    """Raise `ValueError` unless this is a well-formed peer id, to which an answer could be sent."""
    split_address(address_of(peer))
    if not is_peer(peer):
        raise ValueError(f"{peer!r} is not a peer id")
