import socket
from queue import Queue

import numpy as np
import pytest
from helpers import eventually, filled

from kvratchet.transports.plugin import WriteOrder
from kvratchet.transports.pool import make_pool
from kvratchet.transports.tcp import TcpTransport
from kvratchet.transports.tcp.wire import GRANT, HEADER, LANDED, MAGIC, REFUSED


class Heard(Queue):
    def landed(self, order):
        self.put(("landed", order.ticket))

    def failed(self, order, why, *, in_doubt):
        self.put(("failed", order.ticket))

    def fenced(self, ticket):
        self.put(("fenced", ticket))


@pytest.fixture
def tcp():
    transport = TcpTransport()
    transport.heard = Heard()
    transport.start("127.0.0.1", transport.heard)
    yield transport
    transport.close()


def dial(grant):
    ip, port, token = GRANT.unpack(grant)
    return socket.create_connection((socket.inet_ntoa(ip), port), timeout=10), token


def test_more_blocks_than_one_call_or_one_frame_takes(tcp):
    source, target = filled(6000, 4096), np.zeros((6000, 4096), np.uint8)
    here, there = (np.random.default_rng(seed).permutation(6000).tolist() for seed in (1, 2))
    grant = tcp.grant(1, make_pool("kv", target), there)
    tcp.write(WriteOrder(2, 1, "peer", grant, 0, make_pool("kv", source), here))
    assert tcp.heard.get(timeout=20) == ("landed", 2)
    assert np.array_equal(target[there], source[here])


def test_a_revocation_waits_for_the_reading_thread_and_the_rest_of_the_frame_goes_to_scratch(tcp):
    target = np.zeros((2, 1000), np.uint8)
    pool = make_pool("kv", target)
    connection, token = dial(tcp.grant(1, pool, [0]))
    with connection:
        connection.sendall(HEADER.pack(MAGIC, token, 0, 1, 1000) + b"a" * 400)
        eventually(lambda: target[0, 399])
        tcp.revoke(1)
        assert tcp.heard.get(timeout=5) == ("fenced", 1)
        connection.sendall(b"b" * 600)
        assert connection.recv(1) == REFUSED and not target[0, 400:].any()
        connection.sendall(HEADER.pack(MAGIC, GRANT.unpack(tcp.grant(2, pool, [1]))[2], 0, 1, 1000) + b"c" * 1000)
        assert connection.recv(1) == LANDED and target[1].tobytes() == b"c" * 1000


@pytest.mark.parametrize(("right_token", "offset", "count", "size"), [(0, 0, 1, 8), (1, 1, 1, 8), (1, 0, 1, 16)])
def test_a_frame_outside_its_grant_writes_nothing(tcp, right_token, offset, count, size):
    target = np.zeros((2, 8), np.uint8)
    connection, token = dial(tcp.grant(1, make_pool("kv", target), [0]))
    with connection:
        connection.sendall(HEADER.pack(MAGIC, token if right_token else bytes(16), offset, count, size) + b"x" * size)
        assert connection.recv(1) == REFUSED and not target.any()


def test_a_write_to_a_clogged_peer_can_be_cancelled_and_delays_no_other_peer(tcp):
    big, small = make_pool("kv", filled(64, 2**20)), make_pool("kv", filled())
    with socket.create_server(("127.0.0.1", 0)) as clogged:
        grant = GRANT.pack(socket.inet_aton("127.0.0.1"), clogged.getsockname()[1], bytes(16))
        tcp.write(WriteOrder(1, 1, "clogged", grant, 0, big, range(64)))
        tcp.write(WriteOrder(2, 1, "healthy", tcp.grant(3, small, [0]), 0, small, [1]))
        assert tcp.heard.get(timeout=5) == ("landed", 2)
        tcp.cancel(1)
        assert tcp.heard.get(timeout=5) == ("failed", 1)


def test_the_write_after_a_cancelled_one_lands_on_the_same_connection(tcp):
    source, target = filled(65, 2**20), np.zeros((65, 2**20), np.uint8)
    here, there = make_pool("kv", source), make_pool("kv", target)
    tcp.write(WriteOrder(1, 1, "peer", tcp.grant(11, there, range(64)), 0, here, range(64)))
    tcp.write(WriteOrder(2, 1, "peer", tcp.grant(12, there, [64]), 0, here, [64]))
    eventually(lambda: target[0, 0])
    tcp.cancel(1)
    assert ("landed", 2) in {tcp.heard.get(timeout=10), tcp.heard.get(timeout=10)}
    assert np.array_equal(target[64], source[64])
