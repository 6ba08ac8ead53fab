"""What a node holds for its peers: descriptors, and messages that wait."""

import os
import signal
import socket
import time
from collections import deque
from contextlib import ExitStack, contextmanager

import msgspec
import pytest
import zmq
from helpers import eventually, free_address
from remote import Remote

from kvratchet.events import Event, Message
from kvratchet.fsm import NEW, NO_DEADLINE, STAY, Data, Machine, Send, State, edge
from kvratchet.runtime import Coordinator, Node, Router, Timeouts
from kvratchet.runtime.core.messaging import Messenger
from kvratchet.transports.address import Site
from kvratchet.transports.control import dial as dial_module
from kvratchet.transports.control import outboxes as outboxes_module
from kvratchet.transports.control.backlog import Outgoing
from kvratchet.transports.control.connection import new_context
from kvratchet.transports.control.descriptors import _COUNT_EVERY_S, Descriptors
from kvratchet.transports.control.outboxes import Outboxes

MIB = 2**20
KEEP_ERRORS = """
import logging
errors, handler = [], logging.Handler(logging.ERROR)
handler.emit = lambda record: errors.append(record.getMessage())
logging.getLogger("kvratchet").addHandler(handler)
"""

# Descriptors


@pytest.mark.parametrize("end", ["goodbye", "killed"])
def test_descriptors_and_outboxes_go_back_when_peers_have_gone(end):
    with Remote() as p, Remote() as decoders:
        source = p("node = Node('p')", "kv = node.register('kv', np.ones((2, 8)))", "node.address")
        before = p("time.sleep(0.1)", "resources()[1]")
        p("for id in range(12): node.sender(id, kv).send([0])", "None")
        decoders(
            "nodes = [Node(f'd{id}') for id in range(12)]",
            "pools = [node.register('kv', np.zeros((2, 8))) for node in nodes]",
            f"for id, node in enumerate(nodes): node.receiver(id, pools[id], [0], source={source!r}).wait(10)",
            "None",
        )
        assert p("resources()[1]") > before + 12
        if end == "goodbye":
            decoders("for node in nodes: node.close()", "None")
        else:
            decoders.process.kill()
        eventually(lambda: p("resources()[1]") <= before)
        eventually(lambda: not p("len(node._host.driver._outboxes._by_target)"))


@contextmanager
def coordinator_and_workers(soft, hard, workers):
    with Remote() as coordinator, Remote() as fleet:
        address = coordinator(
            KEEP_ERRORS,
            f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))",
            "coordinator = Coordinator(node := Node('c'))",
            "def serving(): return sum(worker.serving for worker in coordinator.workers())",
            "node.address",
        )
        fleet(
            KEEP_ERRORS,
            f"nodes = [Node(f'w{{n}}') for n in range({workers})]",
            f"workers = [Worker(node, 'union', coordinator={address!r}) for node in nodes]",
            "None",
        )
        yield coordinator, fleet


@pytest.mark.parametrize(("soft", "hard"), [(256, 256), (64, 1024)], ids=["three each", "the soft limit rises"])
def test_a_coordinator_serves_as_many_workers_as_its_hard_limit_allows(soft, hard):
    with coordinator_and_workers(soft, hard, 55) as (coordinator, _):
        eventually(lambda: coordinator("serving()") == 55)
        assert not coordinator("errors")


def test_past_the_hard_limit_both_sides_are_told_and_the_rest_are_served_once_there_is_room():
    with coordinator_and_workers(128, 128, 40) as (coordinator, fleet):
        assert "limit of 128 open files" in eventually(lambda: coordinator("errors"))[0]
        assert "limit of open files" in eventually(lambda: fleet("errors"))[0]
        eventually(lambda: coordinator("serving()") >= 20)
        # ZMQ retries without a pause only when accept() finds no descriptor.
        assert coordinator("resources()[1]") < 120 and len(coordinator("errors")) == 1
        served = coordinator("[worker.name for worker in coordinator.workers()]")
        fleet(f"for n in {[int(name[1:]) for name in served]}: nodes[n].close()", "None")
        eventually(lambda: coordinator("serving()") == 40 - len(served), timeout=30)


def test_a_connection_is_turned_away_even_when_other_code_has_taken_every_descriptor():
    with coordinator_and_workers(128, 128, 0) as (coordinator, fleet):
        eventually(lambda: coordinator("node._host.driver._descriptors._reserve is not None"))
        # The lock keeps the node from giving up its reserve while the loop would still take it.
        address = coordinator(
            "import contextlib",
            "with node._host.driver._descriptors._lock, contextlib.suppress(OSError):",
            "    while True: os.dup(0)",
            "node.address",
        )
        time.sleep(_COUNT_EVERY_S)  # The node admits peers until it has counted its free descriptors again.
        fleet(f"Worker(Node('w'), 'union', coordinator={address!r})", "None")
        assert "limit of open files" in eventually(lambda: fleet("errors"))[0]
        assert "limit of 128 open files" in eventually(lambda: coordinator("errors"))[0]


# Messages that wait


def test_re_sends_to_a_frozen_coordinator_take_no_more_room_and_all_arrives_when_it_wakes():
    timeouts = Timeouts(resend=0.02, suspect=60)
    with Remote() as coordinator, Node("r", timeouts=timeouts) as node:
        address = coordinator("coordinator = Coordinator(node := Node('c'))", "node.address")
        router = Router(node, coordinator=address)
        first = router.submit("first", prompt_tokens=1, output_tokens=1)
        booked = "len(node._host.engine.stores['request'].open)"
        eventually(lambda: coordinator(booked) == 1 and first.state == "queued")
        coordinator.process.send_signal(signal.SIGSTOP)
        driver, sent = node._host.driver, []
        send = driver.send
        driver.send = lambda to, data, *rest, **options: (sent.append(len(data)), send(to, data, *rest, **options))
        for id in range(40):
            router.submit(id, prompt_tokens=1, output_tokens=1, payload=bytes(MIB // 2))
        eventually(lambda: sum(sent) > 100 * MIB)
        assert 0 < driver._outboxes.queued_bytes < 21 * MIB
        coordinator.process.send_signal(signal.SIGCONT)
        eventually(lambda: coordinator(booked) == 41)


class OutboxHarness:
    """A node's outboxes, with inboxes that open only when the test calls `receive`."""

    def __init__(self, stack):
        self._stack, self._context = stack, stack.enter_context(new_context(100))
        self.outboxes = Outboxes(self._context, Site("127.0.0.1"), Descriptors(), idle_s=60)
        stack.callback(self.outboxes.close)

    def send(self, to, numbers, size=2**16, is_heartbeat=False):
        messages = (Outgoing(to, bytes([number]) * size, number, is_heartbeat) for number in numbers)
        self.outboxes.send_all(deque(messages))

    def receive(self, address, count):
        """Open an inbox at the address, and return the first byte of each of `count` messages."""
        inbox, numbers, end = self._stack.enter_context(self._context.socket(zmq.PULL)), [], time.monotonic() + 15
        inbox.bind(address)
        while len(numbers) < count and time.monotonic() < end:
            self.outboxes.maintain()
            if inbox.poll(5):
                numbers += [message[0] for message in msgspec.msgpack.decode(inbox.recv())]
        return numbers


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.setattr(outboxes_module, "PEER_BYTES", MIB)
    monkeypatch.setattr(outboxes_module, "TOTAL_BYTES", 3 * MIB)
    with ExitStack() as stack:
        yield OutboxHarness(stack)


def test_a_queue_is_bounded_keeps_its_order_and_lets_a_heartbeat_go_first(harness):
    address = free_address()
    for _ in range(3):
        harness.send(address, range(100))
    harness.send(address, [200], is_heartbeat=True)
    assert harness.outboxes.queued_bytes <= MIB
    assert harness.receive(address, 16) == [200, *range(15)] and not harness.outboxes.queued_bytes


def test_all_queues_together_are_bounded_and_the_long_ones_give_way(harness):
    for _ in range(8):
        harness.send(free_address(), range(100))
        assert harness.outboxes.queued_bytes <= 3 * MIB
    harness.send(healthy := free_address(), [7], size=MIB // 2)
    assert harness.outboxes.queued_bytes <= 3 * MIB and harness.receive(healthy, 1) == [7]


def test_what_waits_for_a_peer_is_dropped_when_it_is_gone_but_not_what_waits_for_its_address(harness):
    address = free_address()
    harness.send(f"p#1@{address}", [1, 2])
    harness.send(address, [3])
    harness.outboxes.forget(f"p#1@{address}")
    assert harness.receive(address, 1) == [3] and not harness.outboxes.is_connected(f"p#1@{address}")


def test_few_descriptors_are_spent_on_retired_peers_that_are_frozen(harness):
    with ExitStack() as stack:
        frozen = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(20)]
        before = len(os.listdir("/proc/self/fd"))
        peers = [f"p#1@tcp://127.0.0.1:{server.getsockname()[1]}" for server in frozen]
        harness.outboxes.send_all(deque(Outgoing(peer, b"dismissed", 0, is_for_gone_peer=True) for peer in peers))
        assert len(os.listdir("/proc/self/fd")) - before < 30


def test_a_killed_worker_is_still_told_of_its_dismissal_but_no_outbox_is_kept_for_it():
    with Node("c", timeouts=Timeouts(heartbeat=0.05, suspect=0.2, retire=0.3)) as node, Remote() as worker:
        coordinator = Coordinator(node)
        worker(f"worker = Worker(Node('w'), 'union', coordinator={node.address!r})", "None")
        eventually(coordinator.workers)
        worker.process.kill()
        eventually(lambda: not coordinator.workers())
        eventually(lambda: not node._host.driver._outboxes._all)
        assert node._host.engine.stores["worker"].open


def test_a_peer_that_dies_while_its_connection_is_full_is_noticed():
    with Remote() as peer, Node("n") as node:
        peer_id, driver = peer("node = Node('p')", "node.peer"), node._host.driver
        node._host.service(Messenger).connections_lost = (lost := []).extend
        driver.send(peer_id, b"", 0)
        driver.flush_sends()
        eventually(lambda: driver.is_connected(peer_id))
        peer.process.send_signal(signal.SIGSTOP)
        for identity in range(40):
            driver.send(peer_id, bytes(MIB + 1), identity)
        assert driver._outboxes.queued_bytes
        peer.process.kill()
        assert eventually(lambda: lost) == [peer_id]


@pytest.mark.parametrize("first_to_time_out", ["we", "the peer"])
def test_a_frozen_peer_is_not_lost_when_a_handshake_times_out_but_is_when_it_exits(
    harness, monkeypatch, first_to_time_out
):
    def lost_within(seconds):
        lost, end = [], time.monotonic() + seconds
        while not lost and time.monotonic() < end:
            lost = harness.outboxes.maintain().lost
            time.sleep(0.01)
        return lost

    monkeypatch.setattr(dial_module, "_TIMED_OUT_S", 0.3, raising=False)
    peer = f"p#1@{(address := free_address())}"
    with new_context(10) as context:
        with context.socket(zmq.PULL) as inbox:
            inbox.bind(address)
            harness.send(peer, [1])
            eventually(lambda: harness.outboxes.is_connected(peer))
        if first_to_time_out == "we":
            harness._context.setsockopt(zmq.HANDSHAKE_IVL, 500)
    with socket.create_server(("127.0.0.1", int(address.rpartition(":")[2]))) as frozen:
        frozen.settimeout(5)
        assert not lost_within(0.05)
        with frozen.accept()[0]:
            assert not lost_within(0.5)
        assert not lost_within(0.3)
    assert lost_within(5) == [peer]


class Begin(Event):
    to: str


class Tick(Message):
    pass


class Count(Data):
    ticks: int = 0


def test_equal_sends_of_one_step_all_arrive():
    counter = Machine(
        "counter",
        data=Count,
        states=[State("open", rank=0, deadline=NO_DEADLINE)],
        edges=[
            edge(NEW, Begin, "open", react=lambda _, begin: [Send(begin.to, "counter", "k", Tick())] * 3),
            edge(NEW, Tick, "open", apply=lambda *_: Count(1)),
            edge("open", Tick, STAY, apply=lambda count, _: Count(count.ticks + 1)),
        ],
    )
    with Node("a", machines=[counter]) as a, Node("b", machines=[counter]) as b:
        a.submit(counter, "k", Begin(b.address))
        eventually(lambda: (entity := b.get(counter, "k")) and entity.data.ticks == 3)
