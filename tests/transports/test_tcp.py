"""The TCP transport without a node, against itself and against raw sockets."""

import random
import socket
import threading
import time
from contextlib import ExitStack, closing
from queue import Queue
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import eventually, filled
from msgspec.structs import replace

from kvratchet.events.window import Window
from kvratchet.transports.address import Site
from kvratchet.transports.plugin import WriteOrder
from kvratchet.transports.tcp import TcpTransport, inbound, outbound, wire
from kvratchet.transports.tcp.wire import (
    ARRIVING,
    GRANT,
    LANDED,
    REFUSED,
    Header,
    handshake_as_reader,
    handshake_as_writer,
)
from kvratchet.transports.tensors import memory_of

KEY, WHOLE = b"key", Window(0, 1)


class RecordingListener(Queue):
    """A listener that queues each report as its kind and ticket."""

    def __init__(self):
        super().__init__()
        self.drops = []

    def landed(self, make_order):
        self.put(("landed", make_order.ticket))

    def failed(self, make_order, why, *, in_doubt):
        self.why = why
        self.put(("failed", make_order.ticket))

    def fenced(self, ticket):
        self.put(("fenced", ticket))

    def dropped(self, why):
        self.drops.append(why)


def started_transport(key=KEY, **options):
    transport = TcpTransport(**options)
    transport.reports = RecordingListener()
    transport.start(Site("127.0.0.1", key=key), transport.reports)
    transport._inbound.listen()
    return closing(transport)


@pytest.fixture
def tcp():
    with started_transport() as transport:
        yield transport


def make_order(ticket, grant, memory, blocks, peer="d", window=WHOLE):
    return WriteOrder(ticket, 1, f"{peer}#1@tcp://127.0.0.1:1", grant, memory, blocks, window, 0, 0, window)


def connect(grant):
    return socket.create_connection(("127.0.0.1", GRANT.unpack(grant)[0]), timeout=10)


def connect_as_writer(grant):
    """Return an authenticated connection to the grant's port, and the grant's token."""
    connection = connect(grant)
    handshake_as_writer(connection, KEY)
    return connection, GRANT.unpack(grant)[1]


def read_answer(connection):
    """Return the answer to a frame, skipping progress notices."""
    while (byte := connection.recv(1)) == ARRIVING:
        pass
    return byte


@pytest.mark.parametrize("frame_bytes", [wire.FRAME_BYTES, 2**20, 5000, 100])
def test_a_write_too_large_for_one_call_or_one_frame_lands(tcp, frame_bytes, monkeypatch):
    monkeypatch.setattr(wire, "FRAME_BYTES", frame_bytes)
    source, target = filled(6000, 4096).reshape(5, 1200, -1), np.zeros((5, 1200, 4096), np.uint8)
    here, there = (np.random.default_rng(seed).permutation(1200).tolist() for seed in (1, 2))
    grant = tcp.grant(1, [(memory_of("kv", list(target)), there)])
    tcp.write(make_order(2, grant, memory_of("kv", list(source)), here, window=Window(0, 5)))
    assert tcp.reports.get(timeout=20) == ("landed", 2)
    assert np.array_equal(target[:, there], source[:, here])


def test_a_revocation_waits_for_the_reading_thread_and_the_rest_of_the_frame_goes_to_scratch(tcp):
    target = np.zeros((2, 1000), np.uint8)
    memory = memory_of("kv", target)
    connection, token = connect_as_writer(tcp.grant(1, [(memory, [0])]))
    with connection:
        connection.sendall(Header(token, 0, 0, 1, 1000, WHOLE).pack() + b"a" * 400)
        eventually(lambda: target[0, 399])
        tcp.revoke(1)
        assert tcp.reports.get(timeout=5) == ("fenced", 1)
        connection.sendall(b"b" * 600)
        assert read_answer(connection) == REFUSED and not target[0, 400:].any()
        token = GRANT.unpack(tcp.grant(2, [(memory, [1])]))[1]
        connection.sendall(Header(token, 0, 0, 1, 1000, WHOLE).pack() + b"c" * 1000)
        assert read_answer(connection) == LANDED and target[1].tobytes() == b"c" * 1000


@pytest.mark.parametrize(
    "wrong",
    [
        {"token": bytes(16)},
        {"pool": 1},
        {"offset": 1},
        {"size": 16},
        {"blocks": 2, "size": 16},
        {"window": Window(1, 2)},
        {"window": Window(0, 1, 1, 4, 12)},
        {"window": Window(0, 1, 2, 0, 8)},
    ],
    ids=str,
)
def test_a_frame_outside_its_grant_writes_nothing_and_is_counted(tcp, wrong):
    target = np.zeros((2, 8), np.uint8)
    connection, token = connect_as_writer(tcp.grant(1, [(memory_of("kv", target), [0])]))
    header = replace(Header(token, 0, 0, 1, 8, WHOLE), **wrong)
    with connection:
        connection.sendall(header.pack() + b"x" * header.size)
        assert read_answer(connection) == REFUSED and not target.any() and len(tcp.reports.drops) == 1


def test_a_cancelled_write_is_not_reported_while_its_source_is_still_being_read(tcp):
    memory, reading, done = memory_of("kv", filled()), threading.Event(), threading.Event()
    grant, gather = tcp.grant(1, [(memory_of("kv", filled()), [0])]), memory.gather
    memory.gather = lambda *arguments: (reading.set(), done.wait(10), gather(*arguments))[-1]
    tcp.write(make_order(2, grant, memory, [0]))
    assert reading.wait(5)
    tcp.cancel(2)
    assert tcp.reports.empty()
    done.set()
    assert tcp.reports.get(timeout=5) == ("failed", 2)


def test_a_small_write_that_the_socket_takes_only_part_of_is_finished(tcp, monkeypatch):
    monkeypatch.setattr(outbound, "_SEND_NOW_BYTES", 2**30)
    monkeypatch.setattr(wire, "_MIN_FRAME_BYTES", 2**30)
    monkeypatch.setattr(wire, "FRAME_BYTES", 2**30)
    source, target = filled(32, 2**20), np.zeros((32, 2**20), np.uint8)
    here, there = memory_of("kv", source), memory_of("kv", target)
    for ticket, blocks in ((1, [0]), (2, range(31, 0, -1))):
        tcp.write(make_order(ticket, tcp.grant(10 + ticket, [(there, blocks)]), here, blocks))
        assert tcp.reports.get(timeout=10) == ("landed", ticket)
        eventually(lambda: tcp._outbound._links[0].is_idle)
    assert np.array_equal(target, source)


def test_a_connection_that_gets_no_thread_is_refused_and_the_next_is_served(tcp, monkeypatch):
    memory = memory_of("kv", filled())
    grant = tcp.grant(1, [(memory, [0])])
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("can't start new thread")))
        with connect(grant) as connection:
            assert connection.recv(1) == b""
    tcp.write(make_order(2, grant, memory, [1]))
    assert tcp.reports.get(timeout=5) == ("landed", 2) and tcp.reports.drops == ["too many data connections"]


def test_a_frame_is_bounded_by_the_rows_that_its_reader_has_to_plan():
    memory, cut = memory_of("kv", np.zeros((64, 2**14, 4), np.uint8)), Window(0, 1, 2, 0, 4)
    narrow = replace(make_order(1, GRANT.pack(1, bytes(16)), memory, range(64)), target=cut)
    assert [header.blocks for header, *_ in wire.split_into_frames(narrow)] == [16] * 4


def test_a_frame_over_the_limit_ends_its_connection(tcp):
    connection, token = connect_as_writer(tcp.grant(1, [(memory_of("kv", filled()), [0])]))
    with connection:
        connection.sendall(Header(token, 0, 0, 1, 2**40, WHOLE).pack())
        assert connection.recv(1) == b"" and tcp.reports.drops == ["a bad data frame"]


def test_a_writer_with_the_grant_but_another_key_writes_nothing(tcp):
    target = np.zeros((16, 32), np.uint8)
    with started_transport(b"another") as other:
        other.write(make_order(2, tcp.grant(1, [(memory_of("kv", target), [0])]), memory_of("kv", filled()), [0]))
        assert other.reports.get(timeout=5) == ("failed", 2) and "handshake" in other.reports.why
    assert not target.any() and tcp.reports.drops == ["a data connection failed its handshake"]


def test_a_reader_without_the_key_gets_no_blocks(tcp):
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        tcp.write(make_order(1, GRANT.pack(impostor.getsockname()[1], bytes(16)), memory_of("kv", filled()), [0]))
        with impostor.accept()[0] as connection:
            connection.sendall(bytes(16 + 32))
            assert tcp.reports.get(timeout=5) == ("failed", 1) and "secret" in tcp.reports.why


def test_silent_connections_do_not_keep_a_peer_out(tcp, monkeypatch):
    monkeypatch.setattr(inbound, "MAX_HANDSHAKES", 4)
    memory = memory_of("kv", filled())
    grant = tcp.grant(1, [(memory, [0])])
    with ExitStack() as silent_connections:
        for _ in range(20):
            silent_connections.enter_context(connect(grant))
        eventually(lambda: len(tcp.reports.drops) == 16)
        tcp.write(make_order(2, grant, memory, [1]))
        assert tcp.reports.get(timeout=5) == ("landed", 2)


def test_a_write_to_a_clogged_peer_can_be_cancelled_delays_no_other_peer_and_leaves_no_thread(tcp):
    big, small = memory_of("kv", filled(64, 2**20)), memory_of("kv", filled())
    tcp.write(make_order(2, tcp.grant(3, [(small, [0])]), small, [1], "healthy"))
    assert tcp.reports.get(timeout=5) == ("landed", 2)
    threads = set(threading.enumerate())
    with socket.create_server(("127.0.0.1", 0)) as server:
        tcp.write(make_order(1, GRANT.pack(server.getsockname()[1], bytes(16)), big, range(64), "clogged"))
        with ExitStack() as connections:
            for _ in range(4):
                handshake_as_reader(clogged := connections.enter_context(server.accept()[0]), KEY)
                clogged.recv(1)
            tcp.write(make_order(4, tcp.grant(5, [(small, [0])]), small, [1], "healthy"))
            assert tcp.reports.get(timeout=5) == ("landed", 4)
            tcp.cancel(1)
            assert tcp.reports.get(timeout=5) == ("failed", 1)
            eventually(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize("how", ["cancel", "revoke"])
def test_the_writes_before_and_after_an_abandoned_one_land(tcp, how):
    source, target = filled(130, 2**20), np.zeros((130, 2**20), np.uint8)
    here, there = memory_of("kv", source), memory_of("kv", target)
    for ticket, blocks in ((1, [128]), (2, range(128)), (3, [129])):
        tcp.write(make_order(ticket, tcp.grant(10 + ticket, [(there, blocks)]), here, blocks))
    eventually(lambda: target[0, 0])
    tcp.cancel(2) if how == "cancel" else tcp.revoke(12)
    eventually(lambda: {("landed", 1), ("landed", 3)} <= set(tcp.reports.queue.copy()))
    assert np.array_equal(target[128:], source[128:])


def hold_staging(memory, holds):
    """Make `gather` wait when `holds(blocks)`, as on a busy GPU. Return the blocks that wait, and what ends it."""
    gather, waiting, release = memory.gather, [], threading.Event()

    def held_gather(blocks, window):
        if holds(blocks):
            waiting.append(blocks)
            release.wait(20)
        return gather(blocks, window)

    memory.gather = held_gather
    return waiting, release


@pytest.mark.parametrize(("options", "connections"), [({}, 4), ({"connections": 1}, 1), ({"connections": 7}, 7)])
def test_a_large_write_is_spread_over_the_connections_and_a_small_room_passes_it(options, connections):
    source, target = filled(65, 2**20), np.zeros((65, 2**20), np.uint8)
    here, there = memory_of("kv", source), memory_of("kv", target)
    waiting, release = hold_staging(here, lambda blocks: blocks[0] < 64)
    with started_transport(**options) as tcp:
        tcp.write(make_order(1, tcp.grant(11, [(there, range(64))]), here, range(64)))
        eventually(lambda: len(waiting) == connections)
        tcp.write(make_order(2, tcp.grant(12, [(there, [64])]), here, [64]))
        assert tcp.reports.get(timeout=10) == ("landed", 2) and len(tcp._inbound._readers) == connections + 1
        release.set()
        assert tcp.reports.get(timeout=10) == ("landed", 1) and np.array_equal(target, source)


@pytest.mark.parametrize("connections", [0, 65, 2.5, "4", None])
def test_a_number_of_connections_that_makes_no_sense_is_refused(connections):
    with pytest.raises(ValueError, match="connections is 1 to 64"):
        TcpTransport(connections=connections)


def test_a_room_of_middle_size_ends_before_a_large_one_that_began_first(tcp):
    here, there = memory_of("kv", filled(272, 2**20)), memory_of("kv", np.zeros((272, 2**20), np.uint8))
    _, release = hold_staging(here, lambda _: True)
    for ticket, blocks in ((1, range(256)), (2, range(256, 272))):
        tcp.write(make_order(ticket, tcp.grant(10 + ticket, [(there, blocks)]), here, blocks))
    release.set()
    assert [tcp.reports.get(timeout=20) for _ in range(2)] == [("landed", 2), ("landed", 1)]


def test_frames_are_sent_while_another_is_staged_and_only_its_room_counts_as_idle(tcp):
    source, target = filled(17, 2**20), np.zeros((17, 2**20), np.uint8)
    here, there = memory_of("kv", source), memory_of("kv", target)
    _, release = hold_staging(here, lambda blocks: blocks[0] == 0)
    tcp.write(order := make_order(1, tcp.grant(11, [(there, range(16))]), here, range(16)))
    eventually(lambda: np.array_equal(target[2:16], source[2:16]))
    time.sleep(0.3)
    tcp.write(make_order(2, tcp.grant(12, [(there, [16])]), here, [16]))
    assert tcp.reports.get(timeout=10) == ("landed", 2) and not target[:2].any()
    assert tcp.idle_s(order.peer, 1) >= tcp.idle_s(order.peer, 3) + 0.25
    release.set()
    assert tcp.reports.get(timeout=10) == ("landed", 1)


def test_a_fence_waits_for_the_readers_of_every_connection(tcp):
    target = np.zeros((3, 1000), np.uint8)
    memory, scattering, release = memory_of("kv", target), threading.Event(), threading.Event()
    memory.scatter = lambda *_: (scattering.set(), release.wait(10))
    grant = tcp.grant(1, [(memory, range(3))])
    with ExitStack() as stack:
        connections = [stack.enter_context(connect_as_writer(grant)[0]) for _ in range(3)]
        for block, (connection, sent) in enumerate(zip(connections, (400, 400, 1000), strict=True)):
            connection.sendall(Header(GRANT.unpack(grant)[1], 0, block, 1, 1000, WHOLE).pack() + b"a" * sent)
        eventually(lambda: target[:, 399].all() and scattering.is_set())
        tcp.revoke(1)
        eventually(lambda: tcp._inbound._by_ticket[1].readers == 1)
        assert tcp.reports.empty()
        release.set()
        assert tcp.reports.get(timeout=5) == ("fenced", 1)
        for connection in connections[:2]:
            connection.sendall(b"b" * 600)
            assert read_answer(connection) == REFUSED
    assert not target[:2, 400:].any()


@pytest.mark.parametrize("first_blocks", [1, 32])
def test_writes_land_when_the_receiver_takes_only_one_connection(tcp, monkeypatch, first_blocks):
    monkeypatch.setattr(inbound, "MAX_CONNECTIONS", 1)
    source, target = filled(65, 2**19), np.zeros((65, 2**19), np.uint8)
    here, there = memory_of("kv", source), memory_of("kv", target)
    for ticket, blocks in enumerate((range(first_blocks), range(first_blocks, 64), [64])):
        tcp.write(make_order(ticket, tcp.grant(10 + ticket, [(there, blocks)]), here, blocks))
        assert tcp.reports.get(timeout=10) == ("landed", ticket)
    assert np.array_equal(target, source) and 0 < len(tcp.reports.drops) < 10


@pytest.mark.parametrize("seed", range(3))
def test_among_random_cancels_and_revocations_each_write_ends_once_and_the_others_land(tcp, seed):
    dice, source, target = random.Random(seed), filled(4096, 2**15), np.zeros((4096, 2**15), np.uint8)
    here, there, first, rooms, abandoned = memory_of("kv", source), memory_of("kv", target), 0, {}, set()
    while (end := first + dice.choice([1, 1, 1, 20, 40, 300])) <= len(source):
        rooms[ticket := len(rooms)], first = range(first, end), end
        tcp.write(make_order(ticket, tcp.grant(1000 + ticket, [(there, rooms[ticket])]), here, rooms[ticket]))
        time.sleep(dice.choice([0, 0, 0.003]))
        if dice.random() < 0.3:
            abandoned.add(victim := max(0, ticket - dice.randrange(4)))
            tcp.cancel(victim) if dice.random() < 0.5 else tcp.revoke(1000 + victim)
    eventually(lambda: not tcp._outbound._unreported)
    tcp.close()
    ends = [report for report in tcp.reports.queue if report[0] != "fenced"]
    assert sorted(ticket for _, ticket in ends) == list(rooms)
    for kind, ticket in ends:
        assert np.array_equal(target[rooms[ticket]], source[rooms[ticket]]) if kind == "landed" else ticket in abandoned


@pytest.mark.parametrize("sizes", [(1, 32), (32, 1)])
def test_no_write_waits_for_a_new_connection_while_an_old_one_works(tcp, monkeypatch, sizes):
    here, there = (memory_of("kv", filled(32, 2**19)) for _ in range(2))
    for ticket, count in enumerate(sizes):
        tcp.write(make_order(ticket, tcp.grant(10 + ticket, [(there, range(count))]), here, range(count)))
        assert tcp.reports.get(timeout=10) == ("landed", ticket)
        monkeypatch.setattr(tcp._inbound, "_admit", lambda connection, stalled=[]: not stalled.append(connection))


def test_many_writers_can_connect_while_the_receiver_accepts_nothing(tcp, monkeypatch):
    release, admit = threading.Event(), tcp._inbound._admit
    monkeypatch.setattr(tcp._inbound, "_admit", lambda connection: release.wait(20) and admit(connection))
    with ExitStack() as connections:
        connections.callback(release.set)
        for _ in range(300):
            connections.enter_context(connect(tcp.grant(1, [])))
        assert not tcp._inbound._readers
