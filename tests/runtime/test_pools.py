"""Layers, several pools, embeddings, closing a pool, and the allocator."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from helpers import eventually, filled
from sim_helpers import FAILED, Side, begin_slow_write

from kvratchet.runtime import BlockAllocator, Node, QuarantineError, Status, TransferError
from kvratchet.sim import World


@pytest.fixture
def p():
    with Node("p") as node:
        yield node


@pytest.fixture
def d():
    with Node("d") as node:
        yield node


def layered(p, d, wanted):
    source, target = filled(48).reshape(3, 16, 32), np.zeros((3, 16, 32), np.uint8)
    sender = p.sender(1, p.register("kv", list(source)))
    return source, target, sender, d.receiver(1, d.register("kv", list(target)), wanted, source=p.address)


def test_a_layer_lands_while_the_next_is_still_being_computed(p, d):
    source, target, sender, receiver = layered(p, d, [5, 6, 7])
    sender.send([1, 2], layers=0, last=False)
    eventually(lambda: np.array_equal(target[0, [5, 6]], source[0, [1, 2]]))
    assert not target[1:].any()
    source[1:] += 1
    with pytest.raises(ValueError, match="have not all come equally far"):
        sender.send([3])
    with pytest.raises(ValueError, match="0 to 2"):
        sender.send([1, 2], layers=[3])
    sender.send([1, 2], layers=range(1, 3), last=False)
    sender.send([3], layers=[2, 0], last=False)
    sender.send([3], layers=1)
    receiver.wait(10)
    assert np.array_equal(target[:, [5, 6, 7]], source[:, [1, 2, 3]])


def test_a_layer_that_was_left_out_fails_the_room(p, d):
    _, _, sender, receiver = layered(p, d, [5])
    sender.send([1], layers=[0, 2])
    with pytest.raises(TransferError, match="only 0 of layer 1 were sent"):
        receiver.wait(10)


class Computed(threading.Event):
    """A stand-in for a CUDA event, with the one method that a room calls."""

    def query(self):
        self.awaited = True
        return self.is_set()


def test_blocks_are_read_only_after_their_event_and_hold_up_no_other_room(p, d):
    source, target, sender, receiver = layered(p, d, [5])
    sender.send([1], after=(event := Computed()))
    eventually(lambda: hasattr(event, "awaited"))
    (done := Computed()).set()
    p.sender(2, sender._impl.pool_handles).send([2], after=done)
    d.receiver(2, receiver._impl.pool_handles, [6], source=p.address).wait(10)
    source[:, 1] = 7
    event.set()
    receiver.wait(10)
    assert (target[:, 5] == 7).all()


def test_a_room_whose_event_never_comes_can_still_be_aborted(p, d):
    _, target, sender, receiver = layered(p, d, [5])
    sender.send([1], after=(event := Computed()))
    eventually(lambda: hasattr(event, "awaited"))
    receiver.abort()
    sender.wait_releasable(5)
    event.set()
    assert not target.any()


@pytest.mark.parametrize("side", [0, 1], ids=["source", "destination"])
def test_a_tensor_that_has_moved_fails_the_room_and_its_old_memory_is_left_alone(p, d, side, caplog):
    tensors = torch.ones(4, 8), torch.zeros(4, 8)
    source, target = p.register("kv", tensors[0]), d.register("kv", tensors[1])
    p.sender(1, source).send([0])
    d.receiver(1, target, [0], source=p.address).wait(10)
    tensors[side].share_memory_()
    p.sender(2, source).send([1])
    with pytest.raises(TransferError, match="write_failed") as caught:
        d.receiver(2, target, [1], source=p.address).wait(10)
    assert "has moved in memory" in f"{caught.value} {caplog.text}"


def test_kv_and_recurrent_state_share_a_room(p, d):
    kv, state = torch.randn(4, 8, 2, 16), torch.randn(6, 3, 5).to(torch.bfloat16)
    kv_there, state_there = torch.zeros(4, 8, 2, 16), torch.zeros(2, 3, 5, dtype=torch.bfloat16)
    p_kv, p_state = p.register("kv", list(kv)), p.register("state", list(state.unbind(1)))
    d_kv, d_state = d.register("kv", list(kv_there)), d.register("state", list(state_there.unbind(1)))
    sender = p.sender(1, [p_kv, p_state])
    receiver = d.receiver(1, [d_state, d_kv], {d_kv: [7, 0], d_state: [1]}, start={d_kv: 1}, source=p.address)
    assert eventually(lambda: sender.wanted) == {p_kv: range(1, 3), p_state: range(1)}
    with pytest.raises(TypeError, match="several pools"):
        sender.send([1])
    with pytest.raises(ValueError, match="blocks names <Pool kv"):
        sender.send({d_kv: [1]})
    sender.send({p_kv: [2, 3, 4]}, last=False)
    sender.send({p_state: [5]})
    receiver.wait(10)
    assert torch.equal(kv_there[:, [7, 0]], kv[:, [3, 4]]) and torch.equal(state_there[1], state[5])
    p.sender(2, p_kv).send([1])
    with pytest.raises(TransferError, match=r"the pools are \['kv'\] on the sender and \['kv', 'state'\]"):
        d.receiver(2, [d_kv, d_state], {d_kv: [1]}, source=p.address).wait(10)


@pytest.mark.parametrize("ranks", [[0], [1], [0, 1]])
def test_ragged_embeddings_reach_one_rank_or_several(ranks):
    encoded = torch.randn(40, 8)
    with World() as world:
        encoder = world.node("encode")
        world.node("prefill", world_size=2)
        room = encoder.sender("image", encoder.register("embeddings", encoded))
        room.send([range(30, 37)], last=False)
        room.send([range(0), range(2, 5)])
        for rank in ranks:
            node, rows = world.node(f"prefill:{rank}"), [range(10, 17), range(0), range(3)]
            pool = node.register("embeddings", target := torch.zeros(20, 8))
            last = node.receiver("image", pool, rows, source=encoder.address, ranks=ranks)
        last.wait(1)
        room.wait(1)
    assert torch.equal(target[10:17], encoded[30:37]) and torch.equal(target[:3], encoded[2:5])


@pytest.mark.parametrize(
    ("sent", "width", "dtype", "complaint"),
    [
        ([range(3), range(3, 8)], 8, "f2", r"the sender has \[3, 5\] rows, and the receiver expects \[5, 3\]"),
        ([range(5)], 8, "f2", r"has \[5\] rows"),
        ([range(5), range(3), range(1)], 8, "f2", r"has \[5, 3, 1\] rows"),
        (range(9), 8, "f2", "has 9 rows"),
        ([range(5), range(3)], 4, "f2", "block_shape"),
        ([range(5), range(3)], 8, "i2", "dtype"),
    ],
)
def test_embeddings_of_another_shape_are_refused_before_any_write(p, d, sent, width, dtype, complaint):
    target = np.zeros((10, 8), "f2")
    p.sender(1, p.register("embeddings", np.ones((10, width), dtype))).send(sent)
    with pytest.raises(TransferError, match=complaint):
        d.receiver(1, d.register("embeddings", target), [range(5), range(7, 10)], source=p.address).wait(10)
    assert not target.any()


def test_a_closed_pool_fails_its_rooms_frees_its_tensors_and_its_name_and_spares_the_others(p, d):
    arrays = filled(), filled()
    alive = [weakref.ref(array) for array in arrays]
    ours, theirs, other = p.register("kv", arrays[0]), d.register("kv", arrays[1]), p.register("other", filled())
    sender, receiver, spared = p.sender(1, ours), d.receiver(1, theirs, [1, 2], source=p.address), p.sender(2, other)
    sender.send([1], last=False)
    eventually(lambda: receiver.poll() is Status.TRANSFERRING)
    del arrays
    with ours, theirs:
        pass
    assert receiver.failure.message == "pool 'kv' was closed" and sender.releasable and spared.failure is None
    eventually(lambda: gc.collect() >= 0 and not any(ref() is not None for ref in alive))
    with pytest.raises(ValueError, match="is closed"):
        p.sender(3, ours)
    p.sender(3, p.register("kv", filled())).send([1])
    d.receiver(3, d.register("kv", filled()), [1], source=p.address).wait(10)


def test_a_pool_that_lacks_proof_raises_and_closes_once_that_comes():
    with World(fences=False) as world:
        p, d = Side(world, "p"), Side(world, "d")
        begin_slow_write(world, p, d, seconds=10)
        with pytest.raises(QuarantineError, match="pool 'kv'"):
            d.kv.close(timeout=1)
        with pytest.raises(ValueError, match="already is a pool"):
            d.node.register("kv", filled())
        world.run(10)
        d.node.register("kv", filled())


def test_a_freed_block_is_not_handed_out_until_every_room_that_had_it_is_releasable():
    with World(fences=False, allow=["block_leak"]) as world:
        p, d = Side(world, "p"), Side(world, "d")
        sources, targets = BlockAllocator(p.kv), BlockAllocator(d.kv)
        taken = sources.allocate(16), targets.allocate(16)
        _, receiving = begin_slow_write(world, p, d)
        sharing = p.sends("b", [1])
        receiving.abort()
        sources.free(taken[0])
        targets.free(taken[1])
        assert (targets.available, targets.held, targets.allocate(16)) == (15, 1, None)
        assert sorted(targets.allocate(16, timeout=10)) == taken[1] and world.now() > 3
        assert sources.held == 1 and 1 not in sources.allocate(15)
        sharing.close()
        assert sharing.poll() is FAILED and sources.allocate(1) == [1]


def test_a_block_stays_its_owners_after_its_room_and_the_allocator_refuses_misuse(p):
    kv = p.register("kv", filled())
    blocks = BlockAllocator(kv)
    [mine] = blocks.allocate(1)
    with p.sender(1, kv) as room:
        room.send([mine], last=False)
        for complaint, call in [
            ("block 9 is not allocated", lambda: room.send([9])),
            ("block 9 is not allocated", lambda: p.receiver(2, kv, [9], source=p.address)),
            ("block 9 is not allocated", lambda: blocks.free([mine, 9])),
            ("which is not releasable", lambda: p.receiver(2, kv, [mine], source=p.address)),
            ("twice", lambda: blocks.free([mine, mine])),
            ("17 blocks can never be had", lambda: blocks.allocate(17, timeout=None)),
            ("already has an allocator", lambda: BlockAllocator(kv)),
        ]:
            with pytest.raises(ValueError, match=complaint):
                call()
    assert room.releasable and blocks.available == 15


@pytest.mark.parametrize("order", [("both", "k", "v"), ("k", "v", "both")], ids="-".join)
def test_a_block_is_refused_in_exactly_the_pools_that_share_a_tensor_with_its_own(order):
    k, v = filled(), filled()
    with World() as world:
        node, tensors = world.node("d"), {"k": k, "v": v, "both": [(k, v)]}
        pools = {name: node.register(name, tensors[name]) for name in order}
        with node.receiver("v", pools["v"], [5], source=node.address):
            with pytest.raises(ValueError, match="block 5 of pool 'both' is in <receiver of room v"):
                node.receiver("both", pools["both"], [5], source=node.address)
            node.receiver("k", pools["k"], [5], source=node.address).close()
        pools["v"].close()
        assert [pool.name for pool in node._rooms.pools.by_name["both"].overlapping] == ["k"]
