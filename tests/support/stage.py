"""Props for tests that read as stories: P is a prefill node, D a decode node."""

import msgspec
import numpy as np
from helpers import filled

from kvratchet.events.codec import decode_envelope


class Side:
    """A node's current incarnation, with a pool."""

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
        return np.array_equal(self.memory[blocks], source.memory[source_blocks])


class Post:
    """Decides the fate of chosen messages."""

    def __init__(self, world):
        self.rules, self.caught = [], []
        world._network.interceptor = self._intercept

    def lose(self, tag, **which):
        self.delay(tag, **which)

    def delay(self, tag, *seconds, sender="", times=1):
        """One copy arrives for each of `seconds`."""
        self.rules += [(tag, sender, seconds)] * times

    def _intercept(self, message):
        envelope = decode_envelope(message)
        tag = msgspec.msgpack.decode(envelope.event)["@"]
        for rule in self.rules:
            if rule[0] == tag and envelope.sender.startswith(rule[1]):
                self.rules.remove(rule)
                self.caught.append(tag)
                return rule[2]
        return None
