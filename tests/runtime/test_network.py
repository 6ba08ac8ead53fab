"""Addresses, the secret, and whatever else arrives on a node's ports."""

import random
import socket
from contextlib import suppress

import msgspec
import numpy as np
import pytest
import zmq
from helpers import eventually, filled, free_address
from remote import Remote, two_hosts

from kvratchet.events.codec import MAX_MESSAGE_BYTES
from kvratchet.fsm.room import join_filter
from kvratchet.runtime import Node, Status, Timeouts, TransferError
from kvratchet.runtime.core import messaging
from kvratchet.transports.address import make_site, split_address
from kvratchet.transports.control.connection import key_pair


def transfer(p, d, id=1):
    source, target = filled(), np.zeros((16, 32), np.uint8)
    p.sender(id, p.register(f"kv{id}", source)).send([1])
    d.receiver(id, d.register(f"kv{id}", target), [2], source=p.address).wait(10)
    return np.array_equal(target[2], source[1])


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True


def free_port():
    return split_address(free_address())[1]


# Address


@pytest.mark.skipif(not has_ipv6(), reason="there is no IPv6 loopback")
@pytest.mark.parametrize("other", ["tcp://[::1]:0", "tcp://127.0.0.1:0"])
def test_an_ipv6_literal_works_on_either_side(other):
    with Node("p", listen="tcp://[::1]:0") as p, Node("d", listen=other) as d:
        assert p.address.startswith("tcp://[::1]:") and transfer(p, d) and transfer(d, p, 2)


def test_a_name_is_advertised_as_it_is_and_the_data_port_can_be_chosen():
    port = free_port()
    with Node("p", advertise="tcp://localhost:0") as p, Node("d", advertise="tcp://localhost:0", data_port=port) as d:
        assert p.address.startswith("tcp://localhost:") and transfer(p, d)
        socket.create_connection(("127.0.0.1", port)).close()
        with Node("clash", data_port=port) as clash, pytest.raises(OSError, match="data_port"):
            clash.register("kv", filled())


@pytest.mark.parametrize(
    ("listen", "advertise", "complaint"),
    [
        ("tcp://0.0.0.0:0", None, "option listen.*set option advertise"),
        ("tcp://[::]:0", None, "option listen.*wildcard"),
        ("tcp://127.0.0.1:0", "tcp://0.0.0.0:1", "option advertise.*wildcard"),
        ("tcp://0.0.0.0:0", "tcp://127.0.0.1:0", "option advertise.*loopback"),
        ("tcp://0.0.0.0:0", "tcp://localhost:0", "option advertise.*loopback"),
        ("tcp://::1:0", None, r"option listen.*tcp://\[::1\]:7000"),
        ("tcp://127.0.0.1:0", "host:1", "option advertise.*looks like"),
        ("tcp://192.0.2.1:0", None, "in KVRATCHET_SECRET, or turn on option insecure"),
    ],
)
def test_an_address_that_peers_could_not_safely_dial_is_refused_by_the_name_of_its_setting(
    listen, advertise, complaint
):
    with pytest.raises(ValueError, match=complaint):
        make_site(listen, advertise, 0, None, insecure=False)


OPEN = "kv = node.register('kv', memory := np.full((2, 8), fill))"
RECEIVE = "(room := node.receiver(1, kv, [0], source=source)).wait_releasable(10)", "str(room.failure or memory[0, 0])"


@pytest.mark.parametrize(("wildcard", "ip"), [("0.0.0.0", "10.9.0.{}"), ("[::]", "[fd09::{}]")])
def test_two_hosts_listen_everywhere_and_advertise_one_address_but_loopback_will_not_do(wildcard, ip):
    def node(number):
        addresses = f"listen='tcp://{wildcard}:0', advertise='tcp://{ip.format(number)}:0'"
        return f"node = Node('n{number}', {addresses}, secret='s')"

    with two_hosts() as (here, there), Remote(here.prefix) as p, Remote(there.prefix) as d:
        source = p(node(1), "fill = 7", OPEN, "node.sender(1, kv).send([0])", "node.address")
        d(f"source, fill = {source!r}, 0", "None")
        assert "set option listen, or advertise" in d("node = Node('d', secret='s')", OPEN, *RECEIVE)
        assert d(node(2), OPEN, *RECEIVE) == "7"


def test_a_rank_with_other_settings_than_its_leader_is_told_which(caplog):
    with Node("p", world_size=2) as leader, Node("p", rank=1, world_size=4, leader=leader.address):
        eventually(lambda: "world_size is 4 on p:1 and 2 on its leader" in caplog.text)


def test_a_peer_that_reaches_us_but_advertises_a_closed_port_is_named_in_an_error(caplog):
    with Node("p") as p, Node("d", advertise=free_address(), timeouts=Timeouts(resend=0.05)) as d:
        d.receiver(1, d.register("kv", filled()), [1], source=p.address)
        eventually(lambda: f"hears {d.peer} but cannot connect to it; check its option advertise" in caplog.text)


# Wire


def test_the_secret_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("KVRATCHET_SECRET", "shared")
    with Node("p") as p, Node("d", secret=b"shared") as d:
        assert transfer(p, d) and "shared" not in repr(p._host.driver.site)


@pytest.mark.parametrize("pinned", [False, True], ids=["by address", "by peer id"])
@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [("a", "b", "secret differs"), (None, "b", "it needs a secret"), ("a", None, "it has none")],
)
def test_a_peer_with_another_secret_is_refused_counted_and_told(ours, theirs, reason, pinned):
    with Node("p", secret=theirs) as p, Node("d", secret=ours) as d:
        room = d.receiver(1, d.register("kv", filled()), [1], source=p.peer if pinned else p.address)
        with pytest.raises(TransferError, match=f"unreachable.*({reason})"):
            room.wait(4)
        assert eventually(p.dropped).keys() == {"a control connection failed its handshake"} and not p._host.engine.seq


def test_knowing_the_public_key_is_not_enough():
    with Node("p", secret="s") as p, zmq.Context() as context, context.socket(zmq.PUSH) as outsider:
        outsider.linger, outsider.curve_serverkey = 0, key_pair(p._host.driver.site.key)[0]
        outsider.curve_publickey, outsider.curve_secretkey = zmq.curve_keypair()
        outsider.connect(p.address)
        outsider.send(b"hello")
        assert eventually(p.dropped).keys() == {"a control connection failed its handshake"}


def test_a_peer_of_a_newer_protocol_is_refused_counted_and_told(monkeypatch):
    envelope = messaging.Envelope
    monkeypatch.setattr(messaging, "Envelope", lambda version, *rest: envelope(version + 1, *rest))
    with Node("p") as p, Node("d") as d:
        with pytest.raises(TransferError, match="it speaks protocol 2 and we speak 3"):
            d.receiver(1, d.register("kv", filled()), [1], source=p.address).wait(4)
        assert p.dropped().keys() == {"another protocol version"} and not p._host.engine.seq


@pytest.mark.parametrize("secret", [None, "s"])
def test_garbage_on_either_port_changes_nothing(secret):
    port, noise = free_port(), random.Random(1).randbytes
    with Node("p", secret=secret) as p, Node("d", secret=secret, data_port=port) as d:
        target = np.zeros((16, 32), np.uint8)
        sender = p.sender(1, p.register("kv", filled()))
        receiver = d.receiver(1, d.register("kv", target), [2], source=p.address)
        eventually(lambda: receiver.poll() is Status.WAITING_FOR_INPUT)
        records = d._host.engine.seq
        garbage = [b"", b"GET / HTTP/1.1\r\n\r\n", b"KVR2" + noise(200), b"\xff" * 2**20, bytes(2**16), noise(2**20)]
        for address in (split_address(d.address), ("127.0.0.1", port)):
            for data in garbage:
                with suppress(ConnectionError), socket.create_connection(address) as outsider:
                    outsider.sendall(data)
        eventually(lambda: d.dropped().get("a data connection failed its handshake") == len(garbage))
        assert d._host.engine.seq == records and not target.any()
        sender.send([1])
        receiver.wait(10)


def test_bad_control_frames_are_counted_and_the_node_goes_on():
    bundle = msgspec.msgpack.encode
    garbage = [
        bundle([b""] * 1000),
        b"",
        b"\xc1",
        b"\x91" * 100_000,
        bundle([b"\x91" * 100_000]),
        bundle([bundle([1, "p#1@nowhere", ""])]),
    ]
    with Node("p") as p, Node("d") as d, zmq.Context() as context, context.socket(zmq.PUSH) as outsider:
        outsider.linger = 0
        outsider.connect(p.address)
        for frame in (*garbage, bundle([bytes(MAX_MESSAGE_BYTES + 1)]), bytes(3 * MAX_MESSAGE_BYTES)):
            outsider.send(frame)
        eventually(lambda: p.dropped() == {"unreadable": len(garbage), "too large": 1})
        assert not p._host.engine.seq and transfer(p, d)


def test_a_peer_cannot_park_rooms_without_end(monkeypatch):
    monkeypatch.setattr(join_filter, "MAX_PARKED_ROOMS", 3)
    with Node("p") as p, Node("d") as d, Node("other") as other:
        kv = d.register("kv", filled())
        rooms = [d.receiver(f"r{id}", kv, [id], source=p.peer) for id in range(4)]
        with pytest.raises(TransferError, match="too_many_rooms"):
            rooms[3].wait(5)
        parked = other.receiver("x", other.register("kv", filled()), [1], source=p.peer)
        source = p.register("kv", filled())
        p.sender("r0", source).send([1])
        rooms[0].wait(5)
        rooms.append(d.receiver("r4", kv, [4], source=p.peer))
        d.sleep(0.1)
        for id, room in (("x", parked), ("r4", rooms[4])):
            p.sender(id, source).send([1])
            room.wait(5)


def test_a_successor_at_an_address_that_was_just_used_serves_at_once():
    address = free_address()
    with Node("d") as d:
        for id in range(3):
            with Node("p", listen=address) as p:
                assert transfer(p, d, id)
            eventually(lambda p=p: not d._host.driver.is_connected(p.peer))
