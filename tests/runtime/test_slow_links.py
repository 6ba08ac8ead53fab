"""The `progress` deadline runs only while no byte moves."""

import socket
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from helpers import eventually, filled
from sim_helpers import Side

from kvratchet.runtime import Deadlines, Node, Status, TransferError
from kvratchet.sim import HoldGil, Partition, World
from kvratchet.transports.tcp.wire import GRANT


def test_rooms_on_a_slow_link_outlast_their_deadlines_and_so_do_those_that_queue_behind_them():
    with World(bytes_per_s=2) as world:
        p, d, short = Side(world, "p"), Side(world, "d"), {"deadlines": Deadlines(queued=1, progress=2)}
        for id in range(2):
            p.sends(id, [id, 2], **short)
        for room in [d.receives(id, [id, 8 + id], p, **short) for id in range(2)]:
            room.wait()
        assert world.now() > 60 and d.holds([0, 1], p, [0, 1])


def test_a_room_fails_once_its_link_has_stopped():
    with World(bytes_per_s=2) as world:
        p, d = Side(world, "p"), Side(world, "d")
        sending, _ = p.sends("a", [0, 1], deadlines=Deadlines(progress=2)), d.receives("a", [0, 1], p)
        world.inject(Partition(nodes=["d"], at_s=9))
        with pytest.raises(TransferError, match="waited 2 s for a write to land"):
            sending.wait()
        assert 9 < world.now() <= 11


def test_a_write_waits_for_a_receiver_that_holds_the_gil():
    with World() as world:
        p, d = Side(world, "p"), Side(world, "d")
        sending, _ = p.sends("a", [], last=False), d.receives("a", [5], p)
        world.run(1)
        world.inject(HoldGil(nodes=["d"], for_s=50))
        sending.send([1])
        sending.wait()
        assert world.now() > 50


@contextmanager
def throttled(node, pieces):
    """Put a proxy before the node's data port. It passes on 2 KiB every 20 ms, and stops after `pieces` of them."""
    inbound, done = node._rooms.transport._inbound, threading.Event()

    def relay(source, target, pieces, pause_s):
        with suppress(OSError):
            while pieces and not done.wait(pause_s) and (data := source.recv(2048)):
                target.sendall(data)
                pieces -= 1

    def serve():
        with server.accept()[0] as writer, socket.create_connection(("127.0.0.1", port)) as reader:
            threading.Thread(target=relay, args=(reader, writer, -1, 0), daemon=True).start()
            relay(writer, reader, pieces, 0.02)
            done.wait(30)

    with socket.create_server(("127.0.0.1", 0)) as server:
        port, inbound._port = inbound._port, server.getsockname()[1]
        assert GRANT.unpack(inbound.grant(0, []))[0] != port
        (proxy := threading.Thread(target=serve, daemon=True)).start()
        yield
        done.set()
        proxy.join(10)


@pytest.mark.parametrize("stops", [False, True], ids=["steady", "stops"])
def test_over_tcp_it_is_the_receiver_that_says_whether_bytes_move_since_buffers_hide_that(stops):
    source, target = filled(1, 2**18), np.zeros((1, 2**18), np.uint8)
    with Node("p") as p, Node("d") as d:
        kv = d.register("kv", target)
        with throttled(d, 10 if stops else -1):
            p.sender(1, p.register("kv", source), deadlines=Deadlines(progress=1.5)).send([0])
            room, began = d.receiver(1, kv, [0], source=p.address), time.monotonic()
            with suppress(TransferError):
                room.wait(60)
    assert time.monotonic() - began > 1.5
    assert (room.failure and room.failure.code, np.array_equal(source, target)) == (
        ("deadline", False) if stops else (None, True)
    )


def test_a_write_that_is_stuck_on_an_old_connection_fails_while_others_reach_its_peer_on_a_new_one():
    is_stalled, done, sockets = threading.Event(), threading.Event(), []

    def relay(source, target, can_stall):
        with suppress(OSError):
            while (data := source.recv(2**16)) and not (can_stall and is_stalled.is_set()):
                target.sendall(data)

    def serve():
        with suppress(OSError):
            while not done.is_set():
                pair = server.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=relay, args=(*ends, not sockets), daemon=True).start()
                sockets.extend(pair)

    def room(id, block):
        (sender := p.sender(id, here, deadlines=Deadlines(progress=2))).send([0])
        return sender, d.receiver(id, there, [block], source=p.address)

    with Node("p") as p, Node("d") as d, socket.create_server(("127.0.0.1", 0)) as server:
        here, there, inbound = p.register("kv", filled()), d.register("kv", filled()), d._rooms.transport._inbound
        port, inbound._port = inbound._port, server.getsockname()[1]
        threading.Thread(target=serve, daemon=True).start()
        room("first", 0)[1].wait(20)
        is_stalled.set()
        (aborted, _), (stuck, _) = room("aborted", 1), room("stuck", 2)
        eventually(lambda: aborted.poll() is stuck.poll() is Status.TRANSFERRING)
        aborted.abort()
        for id in range(100):
            if not stuck.failure:
                room(id, 3)[1].wait(20)
                time.sleep(0.2)
        done.set()
        assert stuck.failure.code == "deadline"
    for each in sockets:
        each.close()
