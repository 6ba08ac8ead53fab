"""The work for one peer does not grow with the number of other peers."""

import sys

import numpy as np
import pytest
from msgspec import Raw

from kvratchet.events.codec import PROTOCOL_VERSION, Envelope, encode
from kvratchet.runtime import Timeouts
from kvratchet.runtime.core.messaging import Goodbye, Messenger, NotHere
from kvratchet.sim import World


def deliver(node, sender, message):
    node._host.driver.callbacks.receive(
        encode(Envelope(PROTOCOL_VERSION, sender, node.peer, "node", "", Raw(encode(message))))
    )


ENDINGS = {
    "silence": lambda world, node, peers: world.run(6),
    "goodbye": lambda world, node, peers: [deliver(node, peer, Goodbye()) for peer in peers],
    "successor": lambda world, node, peers: [deliver(node, "x#1@tcp://x:1", NotHere(peer)) for peer in peers],
    "refusal": lambda world, node, peers: [node._host.service(Messenger).refused(peer, "no") for peer in peers],
}


def lines_run(ending, count):
    """Return how many lines of Python it takes to lose that many peers, with one room each."""
    lines = 0

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    with World() as world:
        node, peers = world.node("d", timeouts=Timeouts(resend=100)), [f"p{n}#1@tcp://p{n}:1" for n in range(count)]
        kv = node.register("kv", np.zeros((count, 1)))
        rooms = [node.receiver(n, kv, [n], source=peer) for n, peer in enumerate(peers)]
        world.run(1.5)
        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            ENDINGS[ending](world, node, peers)
        finally:
            sys.settrace(earlier)
        assert all(room.failure for room in rooms)
    return lines


@pytest.mark.parametrize("ending", ENDINGS)
def test_ten_times_the_peers_cost_at_most_twelve_times_the_work(ending):
    assert lines_run(ending, 200) <= 12 * lines_run(ending, 20)
