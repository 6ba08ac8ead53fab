"""Helpers for simulated scenarios about rooms. In those, P is a prefill node and D is a decode node."""

import msgspec
import numpy as np
import pytest
from helpers import filled

from kvratchet.events.codec import decode_envelope
from kvratchet.runtime import Shard, Status
from kvratchet.sim import SlowWrites

FAILED, SUCCESS = Status.FAILED, Status.SUCCESS
one_sided = pytest.mark.parametrize("world", [False], ids=["one-sided"], indirect=True)
fenced = pytest.mark.parametrize("world", [True], ids=["fenced"], indirect=True)
peer_fenced = pytest.mark.parametrize("world", ["peer"], ids=["peer-fenced"], indirect=True)
each_transport = pytest.mark.parametrize(
    "world", [True, False, "peer"], ids=["fenced", "one-sided", "peer-fenced"], indirect=True
)


class Side:
    """One side of a room: a node's current incarnation, with a pool that is registered again after a restart."""

    def __init__(self, world, name, width=32, **options):
        self.world, self.name, self.width = world, name, width
        world.node(name, **options)
        self._registered_on = None

    @property
    def node(self):
        return self.world.node(self.name)

    @property
    def kv(self):
        if self._registered_on is not self.node:
            self._registered_on = self.node
            self.memory = filled(width=self.width, seed=list(self.node.peer.encode()))
            self._kv = self.node.register("kv", self.memory)
        return self._kv

    def sends(self, id, blocks, last=True, **options):
        room = self.node.sender(id, self.kv, **options)
        room.send(blocks, last=last)
        return room

    def receives(self, id, blocks, source, **options):
        return self.node.receiver(id, self.kv, blocks, source=self.world.address(source.name), **options)

    def holds(self, blocks, source, source_blocks):
        """Return whether these blocks equal those blocks of `source`."""
        return np.array_equal(self.memory[blocks], source.memory[source_blocks])


class Ranks:
    """A node of several tensor ranks. Each has its share of two heads, or a copy of one."""

    def __init__(self, world, name, size=2, **options):
        world.node(name, world_size=size, **options)
        self.world, self.name = world, name
        self.nodes = [world.node(f"{name}:{rank}" if size > 1 else name) for rank in range(size)]
        self.whole = filled(seed=list(name.encode())).reshape(16, 2, 16)
        per_group = size // options.get("groups", 1)
        self.memory = [
            np.split(self.whole, min(2, per_group), 1)[rank % per_group * 2 // per_group].copy() for rank in range(size)
        ]
        shard = Shard(heads=2, axis=1)
        self.kv = [
            node.register("kv", memory, shard=shard) for node, memory in zip(self.nodes, self.memory, strict=True)
        ]

    def sends(self, id, blocks, last=True, on=None, **options):
        rooms = [self.nodes[rank].sender(id, self.kv[rank], **options) for rank in on or range(len(self.nodes))]
        for room in rooms:
            room.send(blocks, last=last, metadata=b"token")
        return rooms

    def receives(self, id, blocks, sender, on=None, **options):
        options = {"source": self.world.address(sender.name)} | options
        return [self.nodes[r].receiver(id, self.kv[r], blocks, **options) for r in on or range(len(self.nodes))]

    def agree(self):
        """Run one round of `agree`, check that all ranks get the same, and return each room's id, status and
        releasability.
        """
        results = {}
        for node in self.nodes:
            self.world._impl.scheduler.spawn(node._host.driver, lambda node=node: results.update({node: node.agree()}))
        self.world.run(0)
        first, *others = ([agreement[:-1] for agreement in results[node]] for node in self.nodes)
        assert all(other == first for other in others)
        return [(agreement.id, agreement.status, agreement.releasable) for agreement in results[self.nodes[0]]]


class MessageInterceptor:
    """Drops, delays or repeats chosen control messages. `caught` lists the tags of those that it has matched."""

    def __init__(self, world):
        self.rules, self.caught = [], []
        world._impl.control_plane.interceptor = self._intercept

    def lose(self, tag, **which):
        self.delay(tag, **which)

    def delay(self, tag, *seconds, sender="", to="", times=1):
        """Deliver one copy of the next `times` matching messages after each delay in `seconds`."""
        self.rules += [(tag, sender, seconds, to)] * times

    def _intercept(self, message):
        envelope = decode_envelope(message)
        tag = msgspec.msgpack.decode(envelope.event)["@"]
        for rule in self.rules:
            if rule[0] == tag and envelope.sender.startswith(rule[1]) and envelope.to.startswith(rule[3]):
                self.rules.remove(rule)
                self.caught.append(tag)
                return rule[2]
        return None


def begin_slow_write(world, p, d, seconds=3):
    """Open a room from P to D whose write takes that many seconds, and return both sides in mid-write."""
    world.inject(SlowWrites(nodes=["p"], by_s=seconds, for_s=0.1))
    sending, receiving = p.sends("a", [1]), d.receives("a", [5], p)
    world.run(0.2)
    assert receiving.poll() is Status.TRANSFERRING
    return sending, receiving
