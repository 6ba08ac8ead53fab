"""Explores every state that one room can reach, on the real machines.

The network is the set of all messages ever sent, any of which may be delivered at any time, again and
again or never. So every order, loss and repetition is covered, without bound. What is bounded is the rest:
one rank a side, `chunks` chunks of one block each, one opening of the receiver, and two of the sender, the
second after its tombstone is gone. Each owner may abort or close at any point, every deadline may pass, each
peer may be suspected, and each write may land, fail, or fail and land later.
"""

import math
from collections import defaultdict, deque
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from kvratchet.events import Failure
from kvratchet.fsm import FAILED, Expired, Send
from kvratchet.fsm.engine import Engine
from kvratchet.fsm.peer.machine import PEER, PeerSilent
from kvratchet.fsm.room import hold, protocol, receiver, sending
from kvratchet.fsm.room.gate import TicketGate
from kvratchet.fsm.room.hold import HOLD
from kvratchet.fsm.room.receiver import RECEIVER
from kvratchet.fsm.room.sender import SENDER
from kvratchet.fsm.table import Crashed
from kvratchet.sim.ratchet import broken_rule

P, D, KEY, WHY = "p", "d", "r@0", Failure("test", "")
EVICT, RESEND = "evict", "resend"
OUTSTANDING, MAY_LAND_YET = "outstanding", "may land yet"


class Node(NamedTuple):
    """All that one engine holds, without the times and record numbers that would tell equal states apart."""

    name: str
    entities: frozenset = frozenset()
    floors: tuple = ((), ())
    openings: int = 0


class Room(NamedTuple):
    p: int
    d: int
    network: int = 0
    """A bit for each message."""
    writes: frozenset = frozenset()
    started: frozenset = frozenset()
    landed: frozenset = frozenset()
    revoked: bool = False


def _without_cause(value):
    """No row looks at why a room failed."""
    if isinstance(getattr(value, "data", None), hold.Hold) and value.data.abort:
        return replace(value, data=replace(value.data, abort=_without_cause(value.data.abort)))
    return replace(value, failure=WHY) if getattr(value, "failure", None) else value


def _can_expire(machine, entity):
    return machine.states[entity.state].deadline not in (None, math.inf)


class Search:
    def __init__(self, fences, chunks):
        self.fences, self.chunks = fences, chunks
        self.nodes, self.node_numbers, self.messages, self.message_bits = [], {}, [], {}
        self.step, self.view, self.choices = cache(self._step), cache(self._view), cache(self._choices)
        self.inbox, self.echoes = cache(self._inbox), cache(self._echoes)

    def run(self):
        """Raises AssertionError, with the shortest path to it, if an invariant can be broken."""
        start = Room(self._number(Node(P)), self._number(Node(D)))
        came_from, queue, networks = {start: None}, deque([start]), defaultdict(list)
        settled = set()
        while queue:
            room = queue.popleft()
            try:
                self._check(room)
                if (silenced := room._replace(network=0)) not in settled:
                    settled.add(silenced)
                    self._check_that_it_ends(silenced)
                for action, after in self._successors(room):
                    # More messages only allow more, so a state is covered by its like with a larger network.
                    seen = networks[after[:2], after[3:]]
                    if not any(after.network | network == network for network in seen):
                        after = after._replace(network=self.echoes(*after[:3]))
                        seen.append(after.network)
                        came_from.setdefault(after, (room, action))
                        queue.append(after)
            except AssertionError as error:
                path = []
                while came_from[room]:
                    room, action = came_from[room]
                    path.append(str(action))
                raise AssertionError("\n".join([str(error), *reversed(path)])) from None
        return came_from.keys()

    # One engine's step. Each distinct one runs once.

    def _step(self, number, action):
        node = self.nodes[number]
        engine = Engine(node.name, [SENDER, RECEIVER, HOLD, PEER])
        gate = TicketGate(engine, fences=self.fences)
        gate._floors, gate._in_doubt = dict(node.floors[0]), set(node.floors[1])
        for machine, is_open, entity in node.entities:
            population = engine.population(machine)
            (population.open if is_open else population.tombstones)[entity.key] = entity
            if not is_open:
                population._evictions.append((math.inf, entity.key))
        broken = []
        for machine in (SENDER, RECEIVER, HOLD):
            engine.watch(machine, lambda *change, machine=machine: broken.append(broken_rule(machine, *change)))
        effects = []
        if action == EVICT:
            for population in engine.populations.values():
                population.drop_tombstones()
        elif action == RESEND:
            for name, is_open, entity in node.entities:
                owes = engine.population(name).machine.states[entity.state].owes
                effects += owes(entity) if owes and is_open else ()
        elif action[0] != SENDER.name or gate.admits(action[1], action[2], 0.0, None):
            engine.submit(*action, 0.0)
        assert not any(broken), broken
        assert not any(isinstance(record.event, Crashed) for record in engine.records), engine.records

        entities = frozenset(
            (name, kept is population.open, _without_cause(replace(entity, seq=0)))
            for name, population in engine.populations.items()
            for kept in (population.open, population.tombstones)
            for entity in kept.values()
        )
        floors = (tuple(gate._floors.items()), tuple(gate._in_doubt))
        opened = isinstance(action[-1], sending.OpenSender | receiver.OpenReceiver)
        effects += [effect for effect, *_ in engine.effects]
        sent = sum({self._bit(node.name, effect) for effect in effects if isinstance(effect, Send)})
        writes = frozenset(effect for effect in effects if isinstance(effect, protocol.Write))
        revokes = any(isinstance(effect, protocol.Revoke) for effect in effects)
        return self._number(Node(node.name, entities, floors, node.openings + opened)), sent, writes, revokes

    def _number(self, node):
        if node not in self.node_numbers:
            self.node_numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self.node_numbers[node]

    def _bit(self, sender, send):
        machine = getattr(send.machine, "name", send.machine)
        letter = (send.to, (machine, send.key, _without_cause(replace(send.message, sender=sender))))
        if letter not in self.message_bits:
            self.message_bits[letter] = 1 << len(self.messages)
            self.messages.append(letter)
        return self.message_bits[letter]

    def _inbox(self, network):
        return [letter for index, letter in enumerate(self.messages) if network >> index & 1]

    def _echoes(self, p, d, network):
        """The network, with all that the two nodes would send without changing: re-sends, and answers to repeats."""
        louder = network
        for name, action in [(P, RESEND), (D, RESEND), *self.inbox(network)]:
            number = p if name == P else d
            after, sent, _, _ = self.step(number, action)
            louder |= sent if after == number else 0
        return network if louder == network else self.echoes(p, d, louder)

    def _view(self, number):
        """The node's room, whether that is still open, and its holds by ticket."""
        entities = self.nodes[number].entities
        rooms = [(entity, is_open) for machine, is_open, entity in entities if machine != HOLD.name]
        holds = {entity.data.ticket: entity for machine, _, entity in entities if machine == HOLD.name}
        return *(rooms[0] if rooms else (None, False)), holds

    def _choices(self, number):
        """What the node's owner, its timers and its heartbeats can do next."""
        node, (room, is_open, _) = self.nodes[number], self.view(number)
        machine, events = (SENDER, []) if node.name == P else (RECEIVER, [])
        destination = protocol.Destination(0, self.chunks, b"")
        if room is None or not room.data.ticket:
            if node.name == P and node.openings < 2:
                events.append(sending.OpenSender(node.openings + 1, protocol.Terms(), 1.0))
            elif node.name == D and not node.openings:
                proof = "fence" if self.fences else "drain"
                opening = receiver.OpenReceiver(1, protocol.Terms(), proof, 1.0, sources=(P,))
                events += [opening, replace(opening, destination=destination)]
        elif not room.data.closed:
            events += [protocol.OwnerAborted(WHY), protocol.Closed()]
            if node.name == P and not room.data.last:
                block = len(room.data.blocks)
                events.append(sending.Chunk((block,), last=block == self.chunks - 1))
            elif node.name == D and room.data.destination is None:
                events.append(receiver.BlocksNamed(destination))
        if is_open:
            events += [Expired(1.0)] * _can_expire(machine, room) + [PeerSilent(WHY)] * bool(machine.peers(room))
        holds = [(HOLD.name, held.key, Expired(1.0)) for held in self.view(number)[2].values()]
        return [(machine.name, KEY, event) for event in events] + holds + [RESEND, EVICT]

    # The room as a whole

    def _act(self, room, name, action):
        number, sent, writes, revokes = self.step(room.p if name == P else room.d, action)
        if name == D:
            return Room(
                room.p, number, room.network | sent, room.writes, room.started, room.landed, room.revoked or revokes
            )
        room = Room(number, room.d, room.network | sent, *room[3:])
        if fresh := writes - room.started:
            room = room._replace(writes=room.writes | {(w, OUTSTANDING) for w in fresh}, started=room.started | fresh)
        return room

    def _successors(self, room):
        for name, number in ((P, room.p), (D, room.d)):
            for action in self.choices(number):
                yield (name, action), self._act(room, name, action)
        for letter in self.inbox(room.network):
            yield letter, self._act(room, *letter)
        yield from self._transport(room, may_fail=True)

    def _transport(self, room, may_fail):
        if self.fences and room.revoked and (held := self.view(room.d)[2].get(1)):
            yield "the fence completes", self._act(room, D, (HOLD.name, held.key, hold.Fenced()))
        refused = self.fences and room.revoked
        for write, stage in room.writes:
            ended = room._replace(writes=room.writes - {(write, stage)})
            landed = (
                ended if refused else ended._replace(landed=room.landed | set(enumerate(write.blocks, write.offset)))
            )
            failed = (SENDER.name, KEY, sending.WriteFailed(write.number, WHY))
            if stage == MAY_LAND_YET:
                yield f"{write} lands late", landed
                continue
            yield (
                f"{write} ends",
                self._act(landed, P, failed if refused else (SENDER.name, KEY, sending.Written(write.number))),
            )
            if may_fail:
                yield (
                    f"{write} fails",
                    self._act(ended._replace(writes=ended.writes | {(write, MAY_LAND_YET)}), P, failed),
                )

    def _check(self, room):
        source_holds, (receiving, _, destination_holds) = self.view(room.p)[2], self.view(room.d)
        for write, stage in room.writes:
            assert stage != OUTSTANDING or write.ticket in source_holds, "reuse: a released source block is being read"
            assert destination_holds or (self.fences and room.revoked), "reuse: a write can land in a released block"
        if receiving is not None and receiving.state == protocol.SUCCESS:
            assert room.landed == {(block, block) for block in range(self.chunks)}, "false success"

    def _check_that_it_ends(self, room):
        """Every message so far is lost and the owners do nothing more. Re-sends and deadlines must end it all."""
        for _ in range(8):
            before = None
            while room != before:
                before = room
                room = self._act(self._act(room, P, RESEND), D, RESEND)
                for letter in self.inbox(room.network):
                    room = self._act(room, *letter)
                room = next((after for _, after in self._transport(room, may_fail=False)), room)
            waiting = [
                (name, machine)
                for name, number, machine in ((P, room.p, SENDER), (D, room.d, RECEIVER))
                if (entity := self.view(number)[0]) and entity.state not in (protocol.SUCCESS, FAILED)
            ]
            if not waiting:
                break
            for name, machine in waiting:
                if _can_expire(machine, self.view(room.p if name == P else room.d)[0]):
                    room = self._act(room, name, (machine.name, KEY, Expired(1.0)))
                    break
        assert not waiting, f"leak: {waiting} never ends"
        sending_room, _, source_holds = self.view(room.p)
        in_doubt = self.nodes[room.p].floors[1] or (sending_room and any(s.in_doubt for s in sending_room.data.seats))
        assert not source_holds, "leak: the source blocks never come back"
        assert not self.view(room.d)[2] or (in_doubt and not self.fences), "leak: the destination never comes back"
