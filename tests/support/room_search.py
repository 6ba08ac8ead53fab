"""Explores every state that one room can reach, on the real machines.

The network is the set of all messages ever sent, any of which may be delivered at any time, again and
again or never. So every order, loss and repetition is covered, without bound. What is bounded is the rest:
`chunks` chunks of one block each, one opening of each receiver, and two of each sender, the second after
its tombstone is gone. Each owner may abort or close at any point, every deadline may pass, each peer may be
suspected, and each write may land, fail, or fail and land later. `upsets` bounds how many of those happen,
counting also each eviction, and each receiver that names its blocks late.

Two senders are pipeline stages and two receivers are tensor ranks, so each sender writes to each receiver.
"""

import math
from collections import defaultdict, deque
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from kvratchet.events import Failure
from kvratchet.events.peers import rank_name
from kvratchet.fsm import FAILED, Expired, Send
from kvratchet.fsm.engine import Engine
from kvratchet.fsm.peer.machine import PEER, PeerSilent
from kvratchet.fsm.room import hold, protocol, receiver_data, sender_data
from kvratchet.fsm.room.hold import HOLD
from kvratchet.fsm.room.join_filter import JoinFilter
from kvratchet.fsm.room.rank_directory import RankDirectory
from kvratchet.fsm.room.receiver import RECEIVER
from kvratchet.fsm.room.sender import SENDER
from kvratchet.fsm.room.sharding import PoolLayout, RankLayout
from kvratchet.fsm.table import Crashed
from kvratchet.runtime.rooms.service import _PROOFS
from kvratchet.sim.audit.monotonicity import broken_rule

KEY, WHY, LEADER = "r@0", Failure("test", ""), "the leader's address"
EVICT, RESEND = "evict", "resend"
OUTSTANDING, MAY_LAND_YET = "outstanding", "may land yet"
UPSETS = (protocol.OwnerAborted, protocol.Closed, Expired, PeerSilent)


class Node(NamedTuple):
    """All that one engine holds, without the times and record numbers that would tell equal states apart."""

    name: str
    entities: frozenset = frozenset()
    floors: tuple = ((), ())
    openings: int = 0


class Room(NamedTuple):
    nodes: tuple
    network: int = 0
    """A bit for each message."""
    writes: frozenset = frozenset()
    started: frozenset = frozenset()
    landed: frozenset = frozenset()
    revoked: frozenset = frozenset()
    """Each writer that can no longer reach a receiver, with that receiver."""
    upsets: int = 0


def _without_cause(value):
    """No row looks at why a room failed."""
    if isinstance(getattr(value, "data", None), hold.HoldData) and value.data.abort:
        return replace(value, data=replace(value.data, abort=_without_cause(value.data.abort)))
    return replace(value, failure=WHY) if getattr(value, "failure", None) else value


def _can_expire(machine, entity):
    return machine.states[entity.state].deadline not in (None, math.inf)


def _is_upset(action):
    event = action[-1]
    queues = isinstance(event, receiver_data.OpenReceiver) and event.destination is None
    return action == EVICT or isinstance(event, UPSETS) or queues


def _sets_up(action):
    opening = (sender_data.OpenSender, sender_data.Chunk, receiver_data.OpenReceiver, protocol.Found)
    return isinstance(action[-1], opening) and not _is_upset(action)


class Search:
    def __init__(self, fences, chunks, senders=1, receivers=1, upsets=None, always_lost=(), aborter=None):
        """With an `aborter`, its abort is the only kind of upset."""
        self.fences, self.chunks, self.upsets, self.always_lost = fences, chunks, upsets, always_lost
        self.aborter, self.terms = aborter, {}
        for rank in range(senders):
            layout = PoolLayout("kv", 2, block_shape=(2,), stage=(rank, rank + 1) if senders > 1 else None)
            self.terms[f"{rank_name('p', rank, senders)}#1"] = protocol.RoomConfig(
                (layout,), "", RankLayout(rank, senders, senders)
            )
        for rank in range(receivers):
            layout = PoolLayout("kv", 2, block_shape=(2,), heads=2, axis=1)
            self.terms[f"{rank_name('d', rank, receivers)}#1"] = protocol.RoomConfig(
                (layout,), "", RankLayout(rank, receivers)
            )
        self.names = list(self.terms)
        self.senders, self.receivers = self.names[:senders], self.names[senders:]
        self.index = {name: index for index, name in enumerate(self.names)} | {LEADER: 0}
        self.roster = RankDirectory(self.senders[0], self.terms[self.senders[0]].place, None, 1)
        for name in self.senders[1:]:
            self.roster.enter(name, self.terms[name].place, 0)
        self.nodes, self.node_numbers, self.messages, self.message_bits = [], {}, [], {}
        self.step, self.view, self.choices = cache(self._step), cache(self._view), cache(self._choices)
        self.inbox, self.echoes = cache(self._inbox), cache(self._echoes)

    def run(self, owners_first=False):
        """Raises AssertionError, with the shortest path to it, if an invariant can be broken.

        With `owners_first`, every rank has opened, sent its blocks and found its sources before the search begins.
        """
        start = Room(tuple(self._number(Node(name)) for name in self.names))
        while owners_first and (due := [room for step, room in self._successors(start) if _sets_up(step[1])]):
            start = due[0]._replace(network=self.echoes(*due[0][:2]))
        came_from, queue, networks = {start: None}, deque([start]), defaultdict(list)
        settled = set()
        while queue:
            room = queue.popleft()
            try:
                self._check(room)
                if (silenced := room._replace(network=0, upsets=0)) not in settled:
                    settled.add(silenced)
                    self._check_that_it_ends(silenced)
                for action, after in self._successors(room):
                    # More messages only allow more, so a state is covered by its like with a larger network.
                    seen = networks[after.nodes, after[2:]]
                    if not any(after.network | network == network for network in seen):
                        after = after._replace(network=self.echoes(*after[:2]))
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
        gate = JoinFilter(engine, drains=self.fences is not True)
        gate._floors, gate._in_doubt = dict(node.floors[0]), dict.fromkeys(node.floors[1])
        for machine, is_open, entity in node.entities:
            population = engine.store(machine)
            (population.open if is_open else population.tombstones)[entity.key] = entity
            if not is_open:
                population._evictions.append((math.inf, entity.key))
        broken = []
        for machine in (SENDER, RECEIVER, HOLD):
            engine.watch(machine, lambda *change, machine=machine: broken.append(broken_rule(machine, *change)))
        effects = []
        if action == EVICT:
            for population in engine.stores.values():
                population.drop_tombstones()
        elif action == RESEND:
            for name, is_open, entity in node.entities:
                owes = engine.store(name).machine.states[entity.state].owes
                effects += owes(entity) if owes and is_open else ()
        elif action[0] == "node":
            effects.append(Send(action[2].sender, RECEIVER, KEY, self.roster.find(action[2], 0)))
        elif action[0] != SENDER.name or gate.admits(action[1], action[2], 0.0, None):
            engine.submit(*action, 0.0)
        assert not any(broken), broken
        assert not any(isinstance(record.event, Crashed) for record in engine.records), engine.records

        entities = frozenset(
            (name, kept is population.open, _without_cause(replace(entity, seq=0)))
            for name, population in engine.stores.items()
            for kept in (population.open, population.tombstones)
            for entity in kept.values()
        )
        floors = (tuple(gate._floors.items()), tuple(gate._in_doubt))
        opened = isinstance(action[-1], sender_data.OpenSender | receiver_data.OpenReceiver)
        effects += [pending.effect for pending in engine.effects]
        sent = sum({self._bit(node.name, effect) for effect in effects if isinstance(effect, Send)})
        writes = frozenset((node.name, effect) for effect in effects if isinstance(effect, protocol.Write))
        revokes = frozenset(pair for effect in effects for pair in self._cut_off_by(node.name, effect))
        return self._number(Node(node.name, entities, floors, node.openings + opened)), sent, writes, revokes

    def _cut_off_by(self, name, effect):
        if isinstance(effect, protocol.Fence):
            return [(writer, name) for writer in effect.writers]
        copies = self.fences is True and isinstance(effect, protocol.Revoke)
        return [(writer, name) for writer in self.senders if copies]

    def _number(self, node):
        if node not in self.node_numbers:
            self.node_numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self.node_numbers[node]

    def _bit(self, sender, send):
        if isinstance(send.message, self.always_lost):
            return 0
        machine = getattr(send.machine, "name", send.machine)
        letter = (self.index[send.to], (machine, send.key, _without_cause(replace(send.message, sender=sender))))
        if letter not in self.message_bits:
            self.message_bits[letter] = 1 << len(self.messages)
            self.messages.append(letter)
        return self.message_bits[letter]

    def _inbox(self, network):
        return [letter for index, letter in enumerate(self.messages) if network >> index & 1]

    def _echoes(self, nodes, network):
        """The network, with all that the nodes would send without changing: re-sends, and answers to repeats."""
        louder = network
        for index, action in [*((index, RESEND) for index in range(len(nodes))), *self.inbox(network)]:
            after, sent, _, _ = self.step(nodes[index], action)
            louder |= sent if after == nodes[index] else 0
        return network if louder == network else self.echoes(nodes, louder)

    def _view(self, number):
        """The node's room, whether that is still open, and its holds by ticket."""
        entities = self.nodes[number].entities
        rooms = [(entity, is_open) for machine, is_open, entity in entities if machine != HOLD.name]
        holds = {entity.data.ticket: entity for machine, _, entity in entities if machine == HOLD.name}
        return *(rooms[0] if rooms else (None, False)), holds

    def _choices(self, number):
        """What the node's owner, its timers and its heartbeats can do next."""
        node, (room, is_open, _) = self.nodes[number], self.view(number)
        sends, terms = node.name in self.senders, self.terms[node.name]
        machine, events = SENDER if sends else RECEIVER, []
        destination = protocol.Destination((protocol.BlockRange(0, self.chunks),), b"")
        if room is None or not room.data.ticket:
            if sends and node.openings < 2:
                events.append(sender_data.OpenSender(node.openings + 1, terms, 1.0))
            elif not sends and not node.openings:
                where = {"source": self.senders[0]} if len(self.senders) == 1 else {"address": LEADER}
                proof, ranks = _PROOFS[self.fences], tuple(range(len(self.receivers)))
                opening = receiver_data.OpenReceiver(1, terms, proof, 1.0, ranks=ranks, **where)
                events += [opening, replace(opening, destination=destination)]
        elif not room.data.closed:
            events += [protocol.OwnerAborted(WHY), protocol.Closed()]
            if sends and not room.data.last:
                block = room.data.chunks
                events.append(sender_data.Chunk(((block,),), last=block == self.chunks - 1))
            elif not sends and room.data.destination is None:
                events.append(receiver_data.BlocksNamed(destination))
        if is_open:
            events += [Expired(1.0)] * _can_expire(machine, room) + [PeerSilent(WHY)] * bool(machine.watched_peers(room))
        holds = [
            (HOLD.name, held.key, Expired(1.0)) for held in self.view(number)[2].values() if _can_expire(HOLD, held)
        ]
        actions = [(machine.name, KEY, event) for event in events] + holds + [RESEND, EVICT]
        if self.aborter is not None:
            abort = [(machine.name, KEY, protocol.OwnerAborted(WHY))] * (node.name == self.aborter)
            actions = [action for action in actions if action in abort or not _is_upset(action)]
        return [(action, _is_upset(action)) for action in actions]

    # The room as a whole

    def _act(self, room, index, action, upset=False):
        number, sent, writes, revokes = self.step(room.nodes[index], action)
        fresh = writes - room.started
        return Room(
            (*room.nodes[:index], number, *room.nodes[index + 1 :]),
            room.network | sent,
            room.writes | {(*write, OUTSTANDING) for write in fresh} if fresh else room.writes,
            room.started | fresh if fresh else room.started,
            room.landed,
            room.revoked | revokes if revokes else room.revoked,
            room.upsets + (upset and self.upsets is not None),
        )

    def _successors(self, room):
        may_upset = room.upsets != self.upsets
        for index, number in enumerate(room.nodes):
            for action, upset in self.choices(number):
                if may_upset or not upset:
                    yield (self.names[index], action), self._act(room, index, action, upset)
        for index, action in self.inbox(room.network):
            if self.step(room.nodes[index], action)[0] != room.nodes[index]:  # the others are echoes
                yield (self.names[index], action), self._act(room, index, action)
        yield from self._transport(room, may_upset and self.aborter is None)

    def _transport(self, room, may_fail):
        for name in {name for _, name in room.revoked}:
            if held := self._view_of(room, name)[2].get(1):
                yield "the fence completes", self._act(room, self.index[name], (HOLD.name, held.key, hold.Fenced()))
        for name, write, stage in room.writes:
            index, refused = self.index[name], (name, write.peer) in room.revoked
            ended = room._replace(writes=room.writes - {(name, write, stage)})
            blocks = {(name, write.peer, *placed) for placed in enumerate(write.blocks, write.offset)}
            landed = ended if refused else ended._replace(landed=room.landed | blocks)
            failed = (SENDER.name, KEY, sender_data.WriteFailed(write.number, WHY))
            if stage == MAY_LAND_YET:
                yield f"{write} lands late", landed
                continue
            written = (SENDER.name, KEY, sender_data.Written(write.number))
            yield f"{write} ends", self._act(landed, index, failed if refused else written)
            if may_fail:
                doubted = ended._replace(writes=ended.writes | {(name, write, MAY_LAND_YET)})
                yield f"{write} fails", self._act(doubted, index, failed, upset=True)

    def _view_of(self, room, name):
        return self.view(room.nodes[self.index[name]])

    def _check(self, room):
        for name, write, stage in room.writes:
            source_holds, destination_holds = self._view_of(room, name)[2], self._view_of(room, write.peer)[2]
            assert stage != OUTSTANDING or write.ticket in source_holds, "reuse: a released source block is being read"
            is_cut_off = (name, write.peer) in room.revoked
            assert destination_holds or is_cut_off, "reuse: a write can land in a released block"
        for name in self.receivers:
            entity = self._view_of(room, name)[0]
            if entity is not None and entity.state == protocol.SUCCESS:
                due = {(source, name, block, block) for source in self.senders for block in range(self.chunks)}
                assert {landed for landed in room.landed if landed[1] == name} == due, "false success"

    def _check_that_it_ends(self, room):
        """Every message so far is lost and the owners do nothing more. Re-sends and deadlines must end it all."""
        for _ in range(4 * len(self.names)):
            room = self._quiet(room)
            waiting = [
                (name, SENDER if name in self.senders else RECEIVER, entity)
                for name in self.names
                if (entity := self._view_of(room, name)[0]) and entity.state not in (protocol.SUCCESS, FAILED)
            ]
            if not waiting:
                break
            for name, machine, entity in waiting:
                if _can_expire(machine, entity):
                    room = self._act(room, self.index[name], (machine.name, KEY, Expired(1.0)))
                    break
        assert not waiting, f"leak: {[name for name, *_ in waiting]} never ends"
        doubted = set()
        for name in self.senders:
            entity, _, holds = self._view_of(room, name)
            assert not holds, "leak: the source blocks never come back"
            doubted |= {peer for peer, _ in self.nodes[room.nodes[self.index[name]]].floors[1]}
            doubted |= {seat.join.sender for seat in (entity.data.seats if entity else ()) if seat.in_doubt}
        for name in self.receivers:
            for held in self._view_of(room, name)[2].values() if self.fences == "peer" and name in doubted else ():
                room = self._quiet(self._act(room, self.index[name], (HOLD.name, held.key, Expired(1.0))))
            may_stay = name in doubted and not self.fences
            assert may_stay or not self._view_of(room, name)[2], "leak: the destination never comes back"

    def _quiet(self, room):
        before = None
        while room != before:
            before = room
            room = room._replace(network=self.echoes(room.nodes, room.network))
            for index, action in self.inbox(room.network):
                if self.step(room.nodes[index], action)[0] != room.nodes[index]:
                    room = self._act(room, index, action)
            room = next((after for _, after in self._transport(room, may_fail=False)), room)
        return room
