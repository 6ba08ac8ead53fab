"""Rooms between live nodes on loopback."""

import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import eventually, filled, free_address

from kvratchet.events import read_log
from kvratchet.runtime import Deadlines, Node, RoomExistsError, Status, Timeouts, TransferError

QUICK = Timeouts(heartbeat=0.1, suspect=1, resend=0.1)


@pytest.fixture
def pair():
    with Node("p") as p, Node("d") as d:
        source, target = filled(), np.zeros((16, 32), np.uint8)
        kp, kd = p.register("kv", source), d.register("kv", target)
        yield SimpleNamespace(
            p=p,
            d=d,
            source=source,
            target=target,
            sender=lambda id=1, **options: p.sender(id, kp, **options),
            receiver=lambda blocks, id=1, **options: d.receiver(id, kd, blocks, source=p.address, **options),
        )


def failure_of(room):
    with pytest.raises(TransferError) as caught:
        room.wait(10)
    room.wait_releasable(10)
    return caught.value.failure


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_tensors_arrive_bit_for_bit(dtype):
    source = [torch.randn(12, 4, 8).to(dtype) for _ in range(3)]
    target = [torch.zeros(10, 4, 8).to(dtype) for _ in range(3)]
    with Node("p") as p, Node("d") as d:
        sender = p.sender(42, p.register("kv", source))
        sender.send(torch.tensor([0, 1]), last=False)
        sender.send([], last=False)
        sender.send([11], metadata=b"first token")
        receiver = d.receiver("42", d.register("kv", target), [7, 3, 9], source=p.address)
        receiver.wait(10)
        sender.wait(10)
    assert receiver.metadata == b"first token" and receiver.releasable and sender.releasable
    for ours, theirs in zip(source, target, strict=True):
        assert torch.equal(ours.view(torch.uint8)[[0, 1, 11]], theirs.view(torch.uint8)[[7, 3, 9]])
        assert not theirs.view(torch.uint8)[[0, 1, 2, 4, 5, 6, 8]].any()


def test_a_queued_receiver_names_its_blocks_later_and_skips_a_cached_prefix(pair):
    receiver = pair.receiver(None)
    assert (receiver.poll(), pair.p.status(1)) == (Status.BOOTSTRAPPING, None)
    sender = pair.sender()
    eventually(lambda: sender.poll() == receiver.poll() == Status.BOOTSTRAPPED)
    assert sender.wanted is None
    receiver.receive([5, 6], start=2, partial=True)
    eventually(lambda: sender.poll() == Status.WAITING_FOR_INPUT)
    assert sender.wanted == range(2, 4)
    sender.send([10, 11, 12], last=False)
    eventually(lambda: receiver.poll() == Status.TRANSFERRING)
    assert not sender.releasable and not receiver.releasable
    sender.send([13, 14])
    receiver.wait(10)
    assert np.array_equal(pair.target[[5, 6]], pair.source[[12, 13]]) and np.count_nonzero(pair.target) == 64


def test_an_empty_room_carries_its_metadata(pair):
    pair.sender().send([], metadata=b"only this")
    receiver = pair.receiver([])
    receiver.wait(10)
    assert receiver.metadata == b"only this"


def test_too_few_blocks_fail_both_sides(pair):
    sender, receiver = pair.sender(), pair.receiver([1, 2])
    sender.send([1])
    assert failure_of(sender).code == failure_of(receiver).code == "too_few_blocks"


def test_an_abort_fails_both_sides_for_good(pair):
    receiver = pair.receiver([1])
    receiver.abort("the client left")
    receiver.abort("again")
    sender = pair.sender()
    assert failure_of(sender).message == failure_of(receiver).message == "the client left"
    assert sender.failure.peer == pair.d.peer
    sender.send([1])
    sender.close()
    assert sender.poll() == pair.p.status(1) == Status.FAILED and not pair.target.any()


def test_only_its_owner_can_fail_a_room_that_succeeded_and_only_until_it_closes(pair):
    sender, receiver = pair.sender(), pair.receiver([1])
    sender.send([1])
    sender.wait(10)
    sender.abort("changed my mind")
    receiver.close()
    receiver.abort("too late")
    assert (sender.poll(), receiver.poll()) == (Status.FAILED, Status.SUCCESS)


def test_a_timeout_changes_nothing_and_a_deadline_fails_the_room(pair):
    sender = pair.sender(deadlines=Deadlines(meet=np.float32(1)))
    with pytest.raises(TimeoutError):
        sender.wait(0)
    assert failure_of(sender).message == "waited 1 s for the receiver to open the room"


def test_changes_lists_each_room_once(pair):
    sender, receiver = pair.sender(), pair.receiver([1])
    assert pair.p.changes(10) == [sender]
    sender.send([1])
    receiver.wait(10)
    assert (pair.d.changes(), pair.d.changes()) == ([receiver], [])


def test_misuse_raises_and_leaves_the_room_alone(pair):
    sender, receiver = pair.sender(), pair.receiver([1])
    for kind, complaint, call in [
        (RoomExistsError, "new id or attempt", lambda: pair.sender("1")),
        (RoomExistsError, "new id or attempt", lambda: pair.receiver([2])),
        (ValueError, "block 16 is outside pool 'kv'", lambda: sender.send([16])),
        (ValueError, "block -1 is outside", lambda: pair.receiver([-1], id=2)),
        (ValueError, "named twice", lambda: pair.receiver([3, 3], id=2)),
        (ValueError, "already has its blocks", lambda: receiver.receive([2])),
        (ValueError, "the limit is", lambda: sender.send([1], metadata=bytes(9 * 2**20))),
        (TypeError, "metadata is bytes", lambda: sender.send([1], metadata="text")),
        (TypeError, "whole numbers", lambda: sender.send([1.5])),
        (TypeError, "this is a mask", lambda: sender.send(np.array([True, False]))),
        (TypeError, "this is a mask", lambda: sender.send(list(torch.tensor([True, False])))),
        (TypeError, "a set has no order", lambda: sender.send({1, 2})),
        (ValueError, "0 to 0", lambda: sender.send([1], layers=torch.tensor(1))),
        (ValueError, "positive number", lambda: Deadlines(meet=None)),
        (TypeError, "source is an address", lambda: pair.d.receiver(2, receiver._impl.pool_handles, source=pair.p)),
        (TypeError, "must be a Deadlines", lambda: pair.sender(2, deadlines=5)),
        (TypeError, "an int or a str", lambda: pair.sender(1.0)),
        (ValueError, "register", lambda: pair.p.sender(2, pair.source)),
    ]:
        with pytest.raises(kind, match=complaint):
            call()
    sender.send([1])
    with pytest.raises(ValueError, match="has had its last chunk"):
        sender.send([2])
    sender.wait(10)
    sender.close()
    with pytest.raises(RoomExistsError):
        pair.sender()
    assert pair.sender(attempt=1).poll() == Status.BOOTSTRAPPING


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"listen": "127.0.0.1:1"}, "looks like tcp://"),
        ({"secret": ""}, "not empty"),
        ({"rank": 2, "world_size": 2}, "rank must be below world_size"),
        ({"world_size": 6, "stages": 4}, "does not divide"),
        ({"transport": "pigeon"}, "there is mooncake, nixl, rdma, tcp"),
        ({"durable": True}, "pass log="),
    ],
)
def test_a_bad_setting_is_named(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        Node("n", **options)


def test_many_threads_share_a_pair_of_nodes(pair):
    def move(block):
        for turn in range(20):
            with (
                pair.sender(f"{block}-{turn}") as sender,
                pair.receiver([block], f"{block}-{turn}") as receiver,
            ):
                sender.send([block])
                receiver.wait(20)
                sender.wait(20)

    threads = [threading.Thread(target=move, args=[block]) for block in range(16)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert np.array_equal(pair.target, pair.source)


def test_closing_fails_the_peers_rooms_at_once_and_leaves_no_thread_or_socket():
    threads, descriptors = set(threading.enumerate()), len(os.listdir("/dev/fd"))
    with Node("d") as d:
        with Node("p") as p:
            sender = p.sender(1, p.register("kv", filled()))
            sender.send([1], last=False)
            receiver = d.receiver(1, d.register("kv", filled()), [1, 2], source=p.address)
            eventually(lambda: receiver.poll() == Status.TRANSFERRING)
        assert failure_of(receiver).code == "aborted" and sender.releasable
        with pytest.raises(RuntimeError, match="is closed"):
            p.register("more", filled())
    eventually(lambda: set(threading.enumerate()) <= threads and len(os.listdir("/dev/fd")) <= descriptors)


HALF_A_SENDER = """
import sys, numpy
from kvratchet.runtime import Node
node = Node("p", listen=sys.argv[1], log=sys.argv[2])
node.sender(1, node.register("kv", numpy.ones((16, 32), "uint8"))).send([1], last=False)
node.sleep(60)
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_sender_that_dies_or_freezes_fails_the_room_and_its_successor_serves(how, tmp_path):
    address, log = free_address(), tmp_path / "p.db"
    process = subprocess.Popen([sys.executable, "-c", HALF_A_SENDER, address, log])
    with Node("d", timeouts=QUICK) as d:
        kv = d.register("kv", filled())
        try:
            receiver = d.receiver(1, kv, [1, 2], source=address)
            eventually(lambda: receiver.poll() == Status.TRANSFERRING and any(read_log(log)))
            process.send_signal(how)
            assert failure_of(receiver).code == "peer_silent"
        finally:
            process.kill()
            process.wait()
        with Node("p", listen=address, log=log) as p:
            assert p.status(1) is None
            p.sender(1, p.register("kv", filled()), attempt=1).send([1])
            d.receiver(1, kv, [1], source=address, attempt=1).wait(10)
    assert ("sender", "failed") in [(r.machine, r.after) for r in read_log(log) if r.event["@"] == "Restarted"]


def test_an_exception_that_leaves_a_with_block_is_named_and_fails_only_an_unfinished_room():
    with Node("p") as p, Node("d") as d:
        here, there = p.register("kv", filled()), d.register("kv", filled())
        p.sender("done", here).send([0])
        with pytest.raises(MemoryError), d.receiver("done", there, [0], source=p.address) as done:
            done.wait(10)
            with p.sender("cut", here) as cut:
                raise MemoryError
        assert done.poll() is Status.SUCCESS and cut.failure.message.endswith("by MemoryError")
