"""Explores every state that one room can reach, on the real machines.

The network is the set of all messages ever sent. Any of them may be delivered at any time, repeatedly or never, so
every order, loss and repetition is covered without bound. The rest is bounded: there are `chunks` chunks of one block
each, each receiver opens once, and each sender opens twice, the second time after its tombstone is gone.

These count as faults, and `faults` bounds how many happen: an owner aborts or closes, a deadline passes, a peer is
suspected, a write fails (and may land later), tombstones are evicted, or a receiver names its blocks late.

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

KEY, FAILURE, LEADER = "r@0", Failure("test", ""), "the leader's address"
EVICT, RESEND = "evict", "resend"
OUTSTANDING, MAY_LAND_YET = "outstanding", "may land yet"
FAULT_EVENTS = (protocol.OwnerAborted, protocol.Closed, Expired, PeerSilent)


class NodeState(NamedTuple):
    """All that one engine holds, without the times and record numbers that would make equal states differ."""

    name: str
    entities: frozenset = frozenset()
    """A (machine name, is open, entity) for each entity."""
    filter_state: tuple = ((), ())
    """The join filter's highest evicted tickets, and its tickets in doubt."""
    openings: int = 0


class RoomState(NamedTuple):
    """One state of the search: every node, the network and the writes."""

    nodes: tuple
    """For each node, the index of its state in `Search.nodes`."""
    network: int = 0
    """A bit for each message that has been sent."""
    writes: frozenset = frozenset()
    """A (sender, write, stage) for each write that may still land."""
    started: frozenset = frozenset()
    landed: frozenset = frozenset()
    revoked: frozenset = frozenset()
    """A (writer, receiver) for each writer that can no longer reach that receiver."""
    faults: int = 0


def _without_cause(value):
    """Replace any failure with one constant, which merges states. No row depends on why a room failed."""
    if isinstance(getattr(value, "data", None), hold.HoldData) and value.data.abort:
        return replace(value, data=replace(value.data, abort=_without_cause(value.data.abort)))
    return replace(value, failure=FAILURE) if getattr(value, "failure", None) else value


def _can_expire(machine, entity):
    return machine.states[entity.state].deadline not in (None, math.inf)


def _is_fault(action):
    event = action[-1]
    names_blocks_later = isinstance(event, receiver_data.OpenReceiver) and event.destination is None
    return action == EVICT or isinstance(event, FAULT_EVENTS) or names_blocks_later


def _is_setup(action):
    """Return whether the action is a fault-free step towards an open room with all its blocks given."""
    opening = (sender_data.OpenSender, sender_data.Chunk, receiver_data.OpenReceiver, protocol.Found)
    return isinstance(action[-1], opening) and not _is_fault(action)


class Search:
    """A breadth-first search over the states of one room.

    Args:
        fences: The transport's `fences`, which selects the receivers' kind of proof.
        chunks: How many chunks each sender gives.
        senders: The number of sending ranks.
        receivers: The number of receiving ranks.
        faults: The most faults on one path, or None for no limit.
        always_lost: Message types that are never delivered, to make the search smaller.
        aborter: A node whose abort is then the only kind of fault.
    """

    def __init__(self, fences, chunks, senders=1, receivers=1, faults=None, always_lost=(), aborter=None):
        self.fences, self.chunks, self.faults, self.always_lost = fences, chunks, faults, always_lost
        self.aborter, self.configs = aborter, {}
        for rank in range(senders):
            layout = PoolLayout("kv", 2, block_shape=(2,), stage=(rank, rank + 1) if senders > 1 else None)
            self.configs[f"{rank_name('p', rank, senders)}#1"] = protocol.RoomConfig(
                (layout,), "", RankLayout(rank, senders, senders)
            )
        for rank in range(receivers):
            layout = PoolLayout("kv", 2, block_shape=(2,), heads=2, axis=1)
            self.configs[f"{rank_name('d', rank, receivers)}#1"] = protocol.RoomConfig(
                (layout,), "", RankLayout(rank, receivers)
            )
        self.names = list(self.configs)
        self.senders, self.receivers = self.names[:senders], self.names[senders:]
        self.index = {name: index for index, name in enumerate(self.names)} | {LEADER: 0}
        self.directory = RankDirectory(self.senders[0], self.configs[self.senders[0]].place, None, 1)
        for name in self.senders[1:]:
            self.directory.register(name, self.configs[name].place, 0)
        self.nodes, self.node_numbers, self.messages, self.message_bits = [], {}, [], {}
        self.step, self.view, self.choices = cache(self._step), cache(self._view), cache(self._choices)
        self.inbox, self.saturate = cache(self._inbox), cache(self._saturate)

    def run(self, owners_first=False):
        """Return the states reached. Raise AssertionError, with the shortest path, if an invariant can be broken.

        With `owners_first`, every rank has opened, sent its blocks and found its sources before the search begins.
        """
        start = RoomState(tuple(self._number(NodeState(name)) for name in self.names))
        while owners_first and (due := [room for step, room in self._successors(start) if _is_setup(step[1])]):
            start = due[0]._replace(network=self.saturate(*due[0][:2]))
        came_from, queue, networks = {start: None}, deque([start]), defaultdict(list)
        settled = set()
        while queue:
            room = queue.popleft()
            try:
                self._check(room)
                if (without_messages := room._replace(network=0, faults=0)) not in settled:
                    settled.add(without_messages)
                    self._check_that_it_ends(without_messages)
                for action, after in self._successors(room):
                    # More messages only allow more steps, so the same state with a larger network covers this one.
                    seen = networks[after.nodes, after[2:]]
                    if not any(after.network | network == network for network in seen):
                        after = after._replace(network=self.saturate(*after[:2]))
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

    # These methods work on one node. Their results are cached, so each distinct step runs once.

    def _step(self, number, action):
        """Apply an action to one node state. Return the new state's index, and the messages, writes and revocations."""
        node = self.nodes[number]
        engine = Engine(node.name, [SENDER, RECEIVER, HOLD, PEER])
        join_filter = JoinFilter(engine, drains=self.fences is not True)
        join_filter._highest_evicted_ticket = dict(node.filter_state[0])
        join_filter._in_doubt = dict.fromkeys(node.filter_state[1])
        for machine, is_open, entity in node.entities:
            store = engine.store(machine)
            (store.open if is_open else store.tombstones)[entity.key] = entity
            if not is_open:
                store._evictions.append((math.inf, entity.key))
        broken = []
        for machine in (SENDER, RECEIVER, HOLD):
            engine.watch(machine, lambda *change, machine=machine: broken.append(broken_rule(machine, *change)))
        effects = []
        if action == EVICT:
            for store in engine.stores.values():
                store.drop_tombstones()
        elif action == RESEND:
            for name, is_open, entity in node.entities:
                owes = engine.store(name).machine.states[entity.state].owes
                effects += owes(entity) if owes and is_open else ()
        elif action[0] == "node":
            found = self.directory.find(action[2], KEY, 0)
            effects.append(Send(action[2].sender, RECEIVER, KEY, found))
        elif action[0] != SENDER.name or join_filter.admits(action[1], action[2], 0.0, None):
            engine.submit(*action, 0.0)
        assert not any(broken), broken
        assert not any(isinstance(record.event, Crashed) for record in engine.records), engine.records

        entities = frozenset(
            (name, kept is store.open, _without_cause(replace(entity, seq=0, version=1, created_seq=0)))
            for name, store in engine.stores.items()
            for kept in (store.open, store.tombstones)
            for entity in kept.values()
        )
        filter_state = (tuple(join_filter._highest_evicted_ticket.items()), tuple(join_filter._in_doubt))
        opened = isinstance(action[-1], sender_data.OpenSender | receiver_data.OpenReceiver)
        effects += [pending.effect for pending in engine.effects]
        sent = sum({self._bit(node.name, effect) for effect in effects if isinstance(effect, Send)})
        writes = frozenset((node.name, effect) for effect in effects if isinstance(effect, protocol.Write))
        revokes = frozenset(pair for effect in effects for pair in self._revoked_by(node.name, effect))
        return self._number(NodeState(node.name, entities, filter_state, node.openings + opened)), sent, writes, revokes

    def _revoked_by(self, name, effect):
        """Return the (writer, receiver) pairs that this effect of the node `name` cuts off."""
        if isinstance(effect, protocol.Fence):
            return [(writer, name) for writer in effect.writers]
        copies = self.fences is True and isinstance(effect, protocol.Revoke)
        return [(writer, name) for writer in self.senders if copies]

    def _number(self, node):
        """Return the index of a node state, adding the state if it is new."""
        if node not in self.node_numbers:
            self.node_numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self.node_numbers[node]

    def _bit(self, sender, send):
        """Return the bit that stands for this message in a network, or 0 if the message is always lost."""
        if isinstance(send.message, self.always_lost):
            return 0
        machine = getattr(send.machine, "name", send.machine)
        delivery = (self.index[send.to], (machine, send.key, _without_cause(replace(send.message, sender=sender))))
        if delivery not in self.message_bits:
            self.message_bits[delivery] = 1 << len(self.messages)
            self.messages.append(delivery)
        return self.message_bits[delivery]

    def _inbox(self, network):
        """Return a (node index, action) for each message in the network."""
        return [delivery for index, delivery in enumerate(self.messages) if network >> index & 1]

    def _saturate(self, nodes, network):
        """Return the network plus all that the nodes can send without changing: re-sends, and answers to repeats."""
        grown = network
        for index, action in [*((index, RESEND) for index in range(len(nodes))), *self.inbox(network)]:
            after, sent, _, _ = self.step(nodes[index], action)
            grown |= sent if after == nodes[index] else 0
        return network if grown == network else self.saturate(nodes, grown)

    def _view(self, number):
        """Return the node's room, whether that room is still open, and the node's holds by ticket."""
        entities = self.nodes[number].entities
        rooms = [(entity, is_open) for machine, is_open, entity in entities if machine != HOLD.name]
        holds = {entity.data.ticket: entity for machine, _, entity in entities if machine == HOLD.name}
        return *(rooms[0] if rooms else (None, False)), holds

    def _choices(self, number):
        """Return what the node's owner, timers and heartbeats can do next, and whether each is a fault."""
        node, (room, is_open, _) = self.nodes[number], self.view(number)
        sends, config = node.name in self.senders, self.configs[node.name]
        machine, events = SENDER if sends else RECEIVER, []
        destination = protocol.Destination((protocol.BlockRange(0, self.chunks),), b"")
        if room is None or not room.data.ticket:
            if sends and node.openings < 2:
                events.append(sender_data.OpenSender(node.openings + 1, config, 1.0, closes_itself=True))
            elif not sends and not node.openings:
                where = {"source": self.senders[0]} if len(self.senders) == 1 else {"address": LEADER}
                proof, ranks = _PROOFS[self.fences], tuple(range(len(self.receivers)))
                flags = {"closes_itself": True, "finds_every_rank": True}
                opening = receiver_data.OpenReceiver(1, config, proof, 1.0, ranks=ranks, **flags, **where)
                events += [opening, replace(opening, destination=destination)]
        elif not room.data.closed:
            events += [protocol.OwnerAborted(FAILURE), protocol.Closed()]
            if sends and not room.data.last:
                block = room.data.chunks
                events.append(sender_data.Chunk(((block,),), last=block == self.chunks - 1))
            elif not sends and room.data.destination is None:
                events.append(receiver_data.BlocksNamed(destination))
        if is_open:
            events += [Expired(1.0)] * _can_expire(machine, room)
            events += [PeerSilent(FAILURE)] * bool(machine.watched_peers(room))
        holds = [
            (HOLD.name, held.key, Expired(1.0)) for held in self.view(number)[2].values() if _can_expire(HOLD, held)
        ]
        actions = [(machine.name, KEY, event) for event in events] + holds + [RESEND, EVICT]
        if self.aborter is not None:
            abort = [(machine.name, KEY, protocol.OwnerAborted(FAILURE))] * (node.name == self.aborter)
            actions = [action for action in actions if action in abort or not _is_fault(action)]
        return [(action, _is_fault(action)) for action in actions]

    # These methods work on the room as a whole.

    def _act(self, room, index, action, is_fault=False):
        """Return the room's state after one node takes an action."""
        number, sent, writes, revokes = self.step(room.nodes[index], action)
        fresh = writes - room.started
        return RoomState(
            (*room.nodes[:index], number, *room.nodes[index + 1 :]),
            room.network | sent,
            room.writes | {(*write, OUTSTANDING) for write in fresh} if fresh else room.writes,
            room.started | fresh if fresh else room.started,
            room.landed,
            room.revoked | revokes if revokes else room.revoked,
            room.faults + (is_fault and self.faults is not None),
        )

    def _successors(self, room):
        """Yield each possible next step, with the state that it leads to."""
        may_fault = room.faults != self.faults
        for index, number in enumerate(room.nodes):
            for action, is_fault in self.choices(number):
                if may_fault or not is_fault:
                    yield (self.names[index], action), self._act(room, index, action, is_fault)
        for index, action in self.inbox(room.network):
            if self.step(room.nodes[index], action)[0] != room.nodes[index]:  # `saturate` covers the others.
                yield (self.names[index], action), self._act(room, index, action)
        yield from self._transport(room, may_fault and self.aborter is None)

    def _transport(self, room, may_fail):
        """Yield each step that the data plane can take: a fence completes, or a write lands or fails."""
        for name in {name for _, name in room.revoked}:
            if held := self._view_of(room, name)[2].get(1):
                yield "the fence completes", self._act(room, self.index[name], (HOLD.name, held.key, hold.Fenced()))
        for name, write, stage in room.writes:
            index, refused = self.index[name], (name, write.peer) in room.revoked
            ended = room._replace(writes=room.writes - {(name, write, stage)})
            blocks = {(name, write.peer, *placed) for placed in enumerate(write.blocks, write.offset)}
            landed = ended if refused else ended._replace(landed=room.landed | blocks)
            failed = (SENDER.name, KEY, sender_data.WriteFailed(write.number, FAILURE))
            if stage == MAY_LAND_YET:
                yield f"{write} lands late", landed
                continue
            written = (SENDER.name, KEY, sender_data.Written(write.number))
            yield f"{write} ends", self._act(landed, index, failed if refused else written)
            if may_fail:
                in_doubt = ended._replace(writes=ended.writes | {(name, write, MAY_LAND_YET)})
                yield f"{write} fails", self._act(in_doubt, index, failed, is_fault=True)

    def _view_of(self, room, name):
        return self.view(room.nodes[self.index[name]])

    def _check(self, room):
        """Check safety: no write can touch released blocks, and a receiver succeeds only with every block."""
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
        """Check liveness: with all messages lost and idle owners, re-sends and deadlines end the room and its holds."""
        for _ in range(4 * len(self.names)):
            room = self._run_until_stable(room)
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
        in_doubt = set()
        for name in self.senders:
            entity, _, holds = self._view_of(room, name)
            assert not holds, "leak: the source blocks never come back"
            in_doubt |= {peer for peer, _ in self.nodes[room.nodes[self.index[name]]].filter_state[1]}
            in_doubt |= {seat.join.sender for seat in (entity.data.seats if entity else ()) if seat.in_doubt}
        for name in self.receivers:
            for held in self._view_of(room, name)[2].values() if self.fences == "peer" and name in in_doubt else ():
                room = self._run_until_stable(self._act(room, self.index[name], (HOLD.name, held.key, Expired(1.0))))
            may_stay = name in in_doubt and not self.fences
            assert may_stay or not self._view_of(room, name)[2], "leak: the destination never comes back"

    def _run_until_stable(self, room):
        """Deliver messages and complete writes, without faults, until nothing changes."""
        before = None
        while room != before:
            before = room
            room = room._replace(network=self.saturate(room.nodes, room.network))
            for index, action in self.inbox(room.network):
                if self.step(room.nodes[index], action)[0] != room.nodes[index]:
                    room = self._act(room, index, action)
            room = next((after for _, after in self._transport(room, may_fail=False)), room)
        return room
