"""An engine makes an ordinary mistake with its blocks. It is refused, and nothing wrong succeeds."""

import copy
import pickle

import numpy as np
import pytest
from clusters import manual_cluster, submit_request
from helpers import filled
from sim_helpers import FAILED, SUCCESS, Ranks, Side, begin_slow_write, each_transport, one_sided

from kvratchet.runtime import BlockAllocator, CacheWorker, RequestError, TieredCache, TransferError
from kvratchet.sim import Crash, SlowWrites

# Counts


@pytest.mark.parametrize(("blocks", "start"), [([7, 8, 9], 0), ([7, 8, 9], 1), ([], 0)])
def test_a_receiver_that_ends_before_the_request_does_fails_the_room_and_names_both_counts(world, p, d, blocks, start):
    sending, receiving = p.sends("a", [0, 1, 2, 3, 4]), d.receives("a", blocks, p, start=start)
    with pytest.raises(TransferError, match=f"has 5 blocks, and the receiver named {len(blocks)} from start={start}"):
        receiving.wait()
    assert sending.failure.code == "too_many_blocks" and "Written" not in world.story("a")


@pytest.mark.parametrize("layers", [None, 1])
def test_a_room_fails_when_the_surplus_comes_in_a_later_chunk_or_in_one_layer(world, layers):
    p, d = world.node("p"), world.node("d")
    sending = p.sender("a", p.register("kv", [filled(), filled()]))
    receiving = d.receiver("a", d.register("kv", [filled(), filled()]), [7, 8], source=p.address)
    sending.send([0, 1], last=False)
    world.run(1)
    sending.send([2], layers=layers, last=False)
    with pytest.raises(TransferError, match="at least 3 blocks"):
        receiving.wait()


def test_a_room_fails_when_the_receiver_leaves_out_a_pool(world, p, d):
    states = [side.node.register("state", filled()) for side in (p, d)]
    p.node.sender("a", [p.kv, states[0]]).send({p.kv: [0], states[0]: [3]})
    with pytest.raises(TransferError, match="pool 'state': the sender has 1 blocks"):
        d.node.receiver("a", [d.kv, states[1]], {d.kv: [5]}, source=p.node.address).wait()


def test_a_surplus_fails_the_room_on_every_rank(world):
    p, d = Ranks(world, "p", 1), Ranks(world, "d", 2)
    p.sends("a", [0, 1, 2])
    rooms = d.receives("a", [5, 6, 7], p, on=[0]) + d.receives("a", [5, 6], p, on=[1])
    world.run(1)
    assert [room.failure.code for room in rooms] == ["too_many_blocks"] * 2


@pytest.mark.parametrize(
    ("options", "got"),
    [({"start": 2}, [2, 3, 4]), ({"partial": True}, [0, 1, 2]), ({"start": 1, "partial": True}, [1, 2, 3])],
)
def test_a_receiver_that_says_which_part_it_wants_gets_it(world, p, d, options, got):
    p.sends("a", [0, 1, 2, 3, 4])
    d.receives("a", [7, 8, 9], p, **options).wait()
    assert d.holds([7, 8, 9], p, got)


# Blocks in two rooms


@each_transport
def test_a_block_that_a_receiver_holds_goes_to_no_other_room_until_that_is_releasable(world, p, d):
    _, first = begin_slow_write(world, p, d)
    queued, relay = d.receives("queued", None, p), d.node.sender("relay", d.kv)
    for call in (lambda: d.receives("b", [4, 5], p), lambda: queued.receive([5]), lambda: relay.send([5])):
        with pytest.raises(ValueError, match="block 5 of pool 'kv' is in <receiver of room a@0"):
            call()
    assert d.node.status("b") is None and queued.poll() is not FAILED
    first.wait()
    p.sends("b", [2, 3])
    d.receives("b", [4, 5], p).wait()
    assert d.holds([4, 5], p, [2, 3])


@one_sided
def test_a_block_in_quarantine_goes_to_no_other_room(world, p, d):
    _, first = begin_slow_write(world, p, d)
    world.inject(Crash(nodes=["p"]))
    first.close()
    world.run(60)
    with pytest.raises(ValueError, match="not releasable"):
        d.receives("b", [5], p)
    d.node.declare_dead(p.node.peer)
    d.receives("b", [5], p).close()


@one_sided
def test_a_restarted_node_has_nothing_in_quarantine(world, p, d):
    begin_slow_write(world, p, d)
    world.inject(Crash(nodes=["p"]))
    world.run(60)
    assert d.node.quarantined()
    world.inject(Crash(nodes=["d"], for_s=1))
    world.run(2)
    assert d.node.quarantined() == []


def test_senders_share_a_block_and_a_receiver_gets_it_only_after_the_last_of_them(world, p, d):
    senders = [p.sends(id, [1, 1]) for id in "ab"]
    for sender in senders:
        with pytest.raises(ValueError, match=f"block 1 of pool 'kv' is in <sender of room {sender.id}@0"):
            p.receives("back", [1], d)
        d.receives(sender.id, [5, 6], p).wait()
        sender.wait()
    p.receives("back", [1], d).close()


def test_two_pools_of_the_same_memory_do_not_share_a_block_either(world, p, d):
    with d.receives("a", [5], p), pytest.raises(ValueError, match="block 5 of pool 'again' is in <receiver of room a"):
        d.node.receiver("b", d.node.register("again", d.memory), [5], source=p.node.address)


# The allocator


def test_a_list_that_was_freed_cannot_free_or_name_the_new_owners_blocks(world, p, d):
    allocator = BlockAllocator(p.kv)
    old = allocator.allocate(2)
    allocator.free(old)
    new = allocator.allocate(2)
    assert sorted(new) == sorted(old)
    sender = p.node.sender("a", p.kv)
    for call in (allocator.free, sender.send, lambda blocks: p.receives("b", {p.kv: blocks}, d)):
        with pytest.raises(ValueError, match="was freed, and has been allocated again"):
            call(old)
    assert allocator.available == 14
    allocator.free(new)
    sender.close()


@pytest.mark.keeps_blocks
def test_a_freed_list_is_refused_as_a_slice_and_after_it_has_grown(p):
    allocator = BlockAllocator(p.kv)
    allocator.free(old := allocator.allocate(2))
    allocator.allocate(2)
    part = old[1:]
    old += allocator.allocate(1)
    for stale in (old, part):
        with pytest.raises(ValueError, match="was freed, and has been allocated again"):
            allocator.free(stale)


@pytest.mark.keeps_blocks
def test_a_list_from_another_allocator_is_refused(p, d):
    ours, theirs = BlockAllocator(p.kv), BlockAllocator(p.node.register("state", filled()))
    ours.allocate(2)
    with pytest.raises(ValueError, match="from pool 'state', not from pool 'kv'"):
        ours.free(theirs.allocate(2))


@pytest.mark.keeps_blocks
def test_a_late_send_of_a_stale_list_does_nothing_on_a_failed_room(p):
    allocator, room = BlockAllocator(p.kv), p.node.sender("a", p.kv)
    allocator.free(old := allocator.allocate(2))
    room.abort()
    allocator.allocate(2)
    room.send(old)
    assert allocator.held == 0 and room.releasable


@pytest.mark.keeps_blocks
def test_an_allocated_list_may_still_be_grown_reused_and_sent_to_other_ranks(p):
    allocator = BlockAllocator(p.kv)
    blocks = allocator.allocate(2)
    blocks += allocator.allocate(1)
    blocks.append(*allocator.allocate(1))
    allocator.free([blocks.pop(0)])
    allocator.allocate(1)
    assert [type(same) for same in (copy.copy(blocks), pickle.loads(pickle.dumps(blocks))) if same == blocks] == [
        list
    ] * 2
    allocator.free(blocks)
    blocks[:] = allocator.allocate(3)
    allocator.free(blocks)
    assert allocator.available == 15


@pytest.mark.keeps_blocks
def test_blocks_go_to_the_oldest_waiter_that_fits(world, p):
    allocator, served = BlockAllocator(p.kv), []
    blocks = allocator.allocate(16)
    for name, count in {"large": 9, "first": 2, "second": 1, "third": 2}.items():
        p.node._host.driver.run_effect_handler(
            lambda name=name, count=count: allocator.allocate(count, None) and served.append(name)
        )
        world.run(0.1)
    for start, end in ((0, 2), (2, 5), (5, 16)):
        allocator.free(blocks[start:end])
        world.run(0.1)
    assert served[0] == "first" and sorted(served[1:3]) == ["second", "third"] and served[3:] == ["large"]


# A tiered cache


@pytest.fixture
def cache(world, d):
    cache = TieredCache(d.node, host_blocks=32)
    CacheWorker(d.node, d.kv, leader=d.node.address)
    cache.wait()
    with cache.acquire(2) as lease:
        lease.publish([11, 12])
    cache.flush()
    return cache


def test_a_receiver_cannot_overwrite_a_leases_hits_or_blocks_that_are_in_no_lease(world, p, d, cache):
    p.sends("a", [0, 1, 2])
    with cache.acquire(3, [11, 12, 13]) as lease:
        before = d.memory[lease.blocks[:2]].copy()
        with pytest.raises(ValueError, match="holds cached KV"):
            d.receives("a", lease.blocks, p)
        with pytest.raises(ValueError, match="in no open lease"):
            d.receives("a", [15], p, start=2)
        d.receives("a", lease.blocks[lease.hits :], p, start=lease.hits).wait()
        assert np.array_equal(d.memory[lease.blocks[:2]], before) and d.holds(lease.blocks[2:], p, [2])
    with d.node.sender("b", d.kv) as room, pytest.raises(ValueError, match="in no open lease"):
        room.send(lease.blocks)


def test_a_receiver_cannot_overwrite_blocks_that_are_being_onboarded(world, p, d, cache):
    cache.acquire(16).close()
    with cache.acquire(2, [11, 12]) as lease, pytest.raises(ValueError, match="being onboarded"):
        d.receives("a", lease.blocks, p)


def test_blocks_being_onboarded_cannot_be_sent_nor_received_into_after_their_lease_is_closed(world, p, d, cache):
    cache.acquire(16).close()
    with cache.acquire(2, [11, 12]) as lease, d.node.sender("a", d.kv) as room:
        with pytest.raises(ValueError, match="being onboarded"):
            room.send(lease.blocks)
        lease.close()
        with pytest.raises(ValueError, match="being onboarded"):
            d.receives("b", lease.blocks, p)


def test_a_closed_leases_blocks_cannot_overwrite_their_new_owners(world, p, d, cache):
    with cache.acquire(16) as lease:
        old = lease.blocks
    with cache.acquire(16), pytest.raises(ValueError, match="was freed, and has been allocated again"):
        d.receives("a", {d.kv: old[2:]}, p)


def test_the_blocks_of_a_failed_receiver_are_not_published(world, p, d, cache):
    with cache.acquire(16) as lease:
        room = d.receives("a", lease.blocks[1:2], p, start=1)
        room.abort()
        room.wait_releasable()
        lease.publish([21, 22, 23])
        assert cache.lookup([21, 22, 23]) == ["device"]
        p.sends("b", [0, 1])
        d.receives("b", lease.blocks[1:2], p, start=1).wait()
        lease.publish([21, 22, 23])
        assert cache.lookup([21, 22, 23]) == ["device"] * 3


def test_blocks_cannot_be_published_before_their_room_has_succeeded(world, p, d, cache):
    world.inject(SlowWrites(nodes=["p"], by_s=3))
    p.sends("a", [0])
    with cache.acquire(1) as lease:
        room = d.receives("a", lease.blocks, p)
        with pytest.raises(ValueError, match="publish it once that room has succeeded"):
            lease.publish([21])
        assert cache.lookup([21]) == []
        room.wait()
        lease.publish([21])
    assert cache.lookup([21]) == ["device"]


def test_a_caller_that_waits_for_blocks_gets_them_once_its_prefix_is_published(world, d, cache):
    hashes, hits = list(range(100, 112)), []

    def wait_for_blocks():
        with cache.acquire(13, hashes, timeout=None) as lease:
            hits.append(lease.hits)

    with cache.acquire(12) as lease:
        d.node._host.driver.run_effect_handler(wait_for_blocks)
        world.run(1)
        assert not hits
        lease.publish(hashes)
        world.run(1)
        assert hits == [12]


# Assignments


@pytest.mark.parametrize("opened", ["without blocks", "with blocks", "on the node"])
def test_decode_cannot_answer_before_its_kv_has_arrived(opened):
    with manual_cluster("p", "d") as (world, coordinator, workers):
        p, d, request = Side(world, "p"), Side(world, "d"), submit_request(coordinator)
        [computing], [decoding] = workers["p"].changes(1), workers["d"].changes(1)
        if opened == "on the node":
            d.node.receiver(pool=d.kv, blocks=[5], **decoding.receiver_args)
        else:
            decoding.receiver(d.kv, [5] if opened == "with blocks" else None)
        for call in (decoding.first_token, decoding.finish):
            with pytest.raises(RuntimeError, match="came before its input"):
                call()
        world.run(1)
        assert request.state == "running" and decoding.active
        computing.sender(p.kv).send([1])
        if opened == "without blocks":
            decoding.incoming.receive([5])
        decoding.incoming.wait()
        decoding.finish(b"right")
        assert request.wait() == b"right" and d.holds([5], p, [1])


@pytest.mark.parametrize("first", ["prefill", "decode"])
def test_prefill_finishes_without_opening_its_sender_and_a_decode_that_waits_for_it_hears_so_at_once(first):
    with manual_cluster("p", "d", retries=0) as (world, coordinator, workers):
        d, request = Side(world, "d"), submit_request(coordinator)
        [computing], [decoding] = workers["p"].changes(1), workers["d"].changes(1)
        for step in [computing.finish, lambda: decoding.receiver(d.kv, [5])][:: 1 if first == "prefill" else -1]:
            step()
            world.run(0.1)
        with pytest.raises(RequestError, match=r"p called finish\(\) without having opened its sender"):
            request.wait(0)


def test_decode_cannot_answer_without_opening_its_receiver():
    with manual_cluster("p", "d") as (world, coordinator, workers):
        world.node("d").register("kv", filled())
        submit_request(coordinator)
        [decoding] = workers["d"].changes(1)
        for call in (decoding.first_token, decoding.finish):
            with pytest.raises(RuntimeError, match="the incoming room is not open"):
                call()
        decoding.fail("enough", retry=False)


def test_a_room_that_was_opened_on_the_node_stays_among_the_nodes_changes():
    with manual_cluster("p", "d") as (world, coordinator, workers):
        p, d, request = Side(world, "p"), Side(world, "d"), submit_request(coordinator)
        [computing], [decoding] = workers["p"].changes(1), workers["d"].changes(1)
        (room := p.node.sender(pool=p.kv, **computing.sender_args)).send([1])
        computing.finish()
        decoding.receiver(d.kv, [5]).wait()
        decoding.finish()
        request.wait()
        world.run(1)
        assert p.node.changes() == [room] and room.releasable


def test_workers_without_pools_move_their_kv_in_some_other_way():
    with manual_cluster("p", "d") as (_, coordinator, workers):
        request = submit_request(coordinator)
        workers["p"].changes(1)[0].finish()
        workers["d"].changes(1)[0].finish(b"its own")
        assert request.wait() == b"its own"


def test_prefill_cannot_send_its_last_chunk_before_its_embeddings_have_arrived():
    with manual_cluster("e", "p", "d") as (world, coordinator, workers):
        e, p, _ = Side(world, "e"), Side(world, "p"), submit_request(coordinator, images=[(32, 32)])
        [encoding], [computing] = workers["e"].changes(1), workers["p"].changes(1)
        computing.receiver(p.kv, [0])
        computing.sender(p.kv).send([1], last=False)
        with pytest.raises(RuntimeError, match="came before its input"):
            computing.outgoing.send([2])
        encoding.sender(e.kv).send([3])
        computing.incoming.wait()
        computing.outgoing.send([2])
        assert computing.incoming.poll() is SUCCESS


# Ranks


def test_agree_is_refused_while_another_call_of_it_is_under_way(p):
    def all_gather(report):
        with pytest.raises(RuntimeError, match="already running"):
            p.node.agree(lambda other: [other])
        return [report]

    assert p.node.agree(all_gather) == [] == p.node.agree(lambda report: [report])
