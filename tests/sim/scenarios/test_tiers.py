"""A tiered cache of two ranks, each with four device blocks of real bytes."""

from unittest.mock import Mock, call

import numpy as np
import pytest
from sim_helpers import MessageInterceptor, Side, one_sided

from kvratchet.runtime import BlockAllocator, CacheWorker, QuarantineError, TieredCache, Worker, WorkerError
from kvratchet.sim import Crash, DamageDisk, FailLog, FailWrites, SlowWrites

A, B = [1, 2, 3], [11, 12, 13]


class Engine:
    def __init__(self, world, directory="nvme", **options):
        self.world = world
        self.cache = TieredCache(world.node("leader"), world_size=2, **options)
        world.node("r", world_size=2)
        self.nodes = [world.node(f"r:{rank}") for rank in range(2)]
        self.memory = [np.zeros((4 + rank, 8), np.uint8) for rank in range(2)]
        self.pools = [node.register("kv", memory) for node, memory in zip(self.nodes, self.memory, strict=True)]
        self.workers = [
            CacheWorker(node, pool, leader=world.address("leader"), directory=directory)
            for node, pool in zip(self.nodes, self.pools, strict=True)
        ]

    def compute(self, lease, hashes):
        """Check a lease's hits, compute its other blocks, and return the hits by tier."""
        hits = lease.wait()
        for rank, memory in enumerate(self.memory):
            kv = np.repeat(np.array(hashes)[:, None] + 100 * rank, 8, 1)
            assert np.array_equal(memory[lease.blocks[:hits]], kv[:hits])
            memory[lease.blocks[hits:]] = kv[hits:]
        lease.publish(hashes)
        return lease.hits_by_tier

    def serve(self, hashes):
        self.cache.wait()
        with self.cache.acquire(len(hashes), hashes, timeout=None) as lease:
            return self.compute(lease, hashes)

    def overwrite(self):
        with self.cache.acquire(4, timeout=None):
            for memory in self.memory:
                memory[:] = 255


def offloaded(world, **options):
    engine = Engine(world, **options)
    engine.serve(A)
    engine.cache.flush()
    engine.overwrite()
    return engine


@pytest.mark.parametrize(
    ("sizes", "found"),
    [
        ({"host_blocks": 8}, ["host"] * 3),
        ({"disk_blocks": 8}, ["disk"] * 3),
        ({"host_blocks": 1, "disk_blocks": 8}, ["disk", "disk", "host"]),
    ],
)
def test_overwritten_blocks_come_back(world, sizes, found):
    engine = offloaded(world, **sizes)
    assert all(worker.ready() for worker in engine.workers) and engine.cache.stats().size["device"] == 4
    assert engine.cache.lookup([*A, 4]) == found
    assert engine.serve([*A, 4]) == {tier: found.count(tier) for tier in found}
    assert engine.serve(A) == {"device": 3}


def test_a_block_is_visible_only_when_every_rank_holds_it(world):
    engine = Engine(world, host_blocks=8)
    world.inject(SlowWrites(nodes=["r:1"], by_s=10, for_s=1))
    engine.serve(A)
    world.run(9)
    assert engine.cache.stats().cached["host"] == 0
    assert engine.cache.acquire(4) is None  # One block is being read.
    engine.cache.flush()
    assert engine.cache.stats().cached["host"] == 3


def test_a_block_that_one_rank_failed_to_offload_is_a_miss_and_is_offloaded_when_next_used(world):
    engine = Engine(world, disk_blocks=8)
    world.inject(FailWrites(nodes=["r:1"], for_s=1))
    engine.serve(A)
    with pytest.raises(WorkerError, match="the transfer from device to disk failed: rank 1: OSError") as caught:
        engine.cache.flush()
    assert list(caught.value.failures) == [1] and engine.cache.stats().cached["disk"] == 0
    world.run(1)
    engine.serve(A)
    engine.cache.flush()
    engine.overwrite()
    assert engine.serve(A) == {"disk": 3}


@pytest.mark.parametrize(("fault", "damaged", "failed"), [(DamageDisk, 3, 0), (FailWrites, 0, 1)])
def test_what_one_rank_cannot_read_is_a_miss(world, fault, damaged, failed):
    engine = offloaded(world, disk_blocks=8)
    world.inject(fault(nodes=["r:0"], for_s=1))
    assert engine.serve(A) == {}
    world.run(1)
    engine.cache.flush()
    stats = engine.cache.stats()
    assert (stats.damaged, stats.failed_transfers) == (damaged, failed)
    engine.overwrite()
    assert engine.serve(A) == {"disk": 3}


def test_a_late_onboarding_fails_its_lease_and_keeps_its_blocks_from_others_until_it_ends(world):
    engine = offloaded(world, host_blocks=8, transfer_timeout=5)
    world.inject(SlowWrites(nodes=["r:0"], by_s=20, for_s=1))
    with engine.cache.acquire(3, A) as lease, pytest.raises(WorkerError, match="rank 0 did not answer in time"):
        lease.wait()
    assert engine.cache.stats().available == 1 and engine.cache.lookup(A) == []
    assert engine.serve(A[:1]) == {} and world.now() < 6  # It does not queue behind the stuck rank.
    engine.serve(B)
    assert world.now() > 20 and engine.serve(B) == {"device": 3}


def test_a_lease_may_be_closed_while_it_is_onboarded(world):
    engine = offloaded(world, host_blocks=8)
    lease = engine.cache.acquire(3, A)
    with pytest.raises(RuntimeError, match="still being onboarded"):
        lease.publish(A)
    lease.close()
    assert engine.cache.acquire(2) is None
    world.run(1)
    assert engine.serve(A) == {"device": 3}


def test_eviction_never_takes_a_block_in_use(world):
    engine = Engine(world, host_blocks=1)
    engine.cache.wait()
    with engine.cache.acquire(3, A) as lease:
        engine.compute(lease, A)
        for other in range(20, 30):
            engine.serve([other])
        assert engine.cache.acquire(2, timeout=5) is None and engine.serve(A) == {"device": 3}
        assert lease.grow() and not lease.grow() and len(lease.blocks) == 4


@pytest.mark.parametrize("tag", ["Run", "Ran"])
def test_a_lost_message_only_delays_a_transfer(world, tag):
    engine = offloaded(world, host_blocks=8)
    MessageInterceptor(world).lose(tag)
    assert engine.serve(A) == {"host": 3} and world.now() > 1


def test_a_rank_that_dies_in_a_transfer_ends_the_cache_everywhere(world):
    engine = offloaded(world, host_blocks=8)
    world.inject(SlowWrites(nodes=["r"], by_s=3))
    world.inject(Crash(nodes=["r:1"], at_s=1))
    lease, other = engine.cache.acquire(3, A), engine.cache.acquire(1)
    for use in (lease.wait, lambda: engine.cache.acquire(1), engine.cache.flush, other.grow):
        with pytest.raises(WorkerError, match="rank 1 was lost"):
            use()
    lease.close()
    world.run(3)
    assert engine.workers[0].failure.code == "rank_lost"


def test_a_rank_learns_that_its_cache_was_closed(world):
    engine = offloaded(world, host_blocks=8)
    engine.cache.close()
    world.run(1)
    with pytest.raises(WorkerError, match="dismissed its ranks"):
        engine.workers[0].ready()


@one_sided
@pytest.mark.keeps_blocks
def test_blocks_that_a_room_may_still_write_to_go_to_no_other_lease(world):
    p, d = Side(world, "p"), Side(world, "d")
    cache = TieredCache(d.node, host_blocks=8)
    CacheWorker(d.node, d.kv, leader=d.node.address)
    cache.wait()
    world.inject(SlowWrites(nodes=["p"], by_s=3))
    p.sends("a", [1])
    with cache.acquire(2) as lease, d.receives("a", lease.blocks[:1], p) as room:
        world.run(1)
    assert cache.stats().available == 15 and not room.releasable
    assert cache.acquire(16, timeout=10) and room.releasable


def test_a_new_worker_is_told_all_that_is_cached(world):
    engine, reports = offloaded(world, host_blocks=8), []
    for _ in range(2):
        worker = Mock(Worker)
        engine.cache.report_to(worker)
        engine.cache.report_to(worker)
        reports.append(worker.report_cache.call_args_list)
    assert reports == [[call(stored=A, evicted=[], tier="host")]] * 2


def test_a_failing_log_stops_transfers_and_not_the_device_tier(world):
    engine = offloaded(world, host_blocks=8)
    world.inject(FailLog(nodes=["leader"], for_s=5))
    world.run(1)
    assert (engine.serve(B), engine.serve(B), engine.cache.stats().cached["host"]) == ({}, {"device": 3}, 3)
    world.run(5)
    engine.cache.flush()
    assert engine.cache.stats().cached["host"] == 6


@pytest.mark.parametrize("what", ["workers", "pools", "nodes"])
def test_closing_waits_for_the_copy_under_way(world, what):
    engine = offloaded(world, host_blocks=8)
    world.inject(SlowWrites(nodes=["r:1"], by_s=3))
    engine.cache.acquire(3, A)
    world.run(0.1)
    if what != "nodes":
        with pytest.raises(QuarantineError, match="a tier copy of pool 'kv' has not ended"):
            getattr(engine, what)[1].close(timeout=1)
    getattr(engine, what)[1].close()
    engine.memory[1][:] = 0
    world.run(10)
    assert not engine.memory[1].any() and engine.workers[1].failure is None


@pytest.mark.parametrize(
    ("options", "kind", "error"),
    [
        ({"host_gb": 1e-8}, ValueError, "host_gb=1e-08 comes to 0 blocks of 16 bytes"),
        ({"disk_blocks": 3, "directory": None}, WorkerError, "a disk tier needs directory="),
    ],
)
def test_a_failed_start_is_told_to_the_leader_and_the_ranks(world, options, kind, error):
    engine = Engine(world, **options)
    with pytest.raises(kind, match=error):
        engine.cache.wait()
    for worker in engine.workers:
        with pytest.raises(WorkerError, match=error):
            worker.wait()


def test_a_missing_rank_is_named(world):
    cache = TieredCache(world.node("leader"), host_blocks=1, timeout=10)
    with pytest.raises(RuntimeError, match="not ready"):
        cache.acquire(1)
    with pytest.raises(WorkerError, match="rank 0 of 1 did not join within 10 s"):
        cache.wait()


@pytest.mark.keeps_blocks
def test_misuse_is_named(world):
    engine = offloaded(world, host_blocks=8)
    lease = engine.cache.acquire(2, B[:2])
    lease.publish(B[:1])
    for error, misuse in [
        ("5 blocks can never be had", lambda: engine.cache.acquire(5)),
        ("3 hashes for 2 blocks", lambda: engine.cache.acquire(2, A)),
        ("hashes has a repeat", lambda: engine.cache.acquire(2, [1, 1])),
        ("hashes has a repeat", lambda: engine.cache.acquire(2).publish([1, 1])),
        ("timeout is a number of seconds", lambda: engine.cache.acquire(1, timeout="1")),
        ("3 hashes for a lease of 2", lambda: lease.publish(B)),
        ("must start at the prompt's first block", lambda: lease.publish(B[1:])),
        ("already has an allocator, a cache", lambda: BlockAllocator(engine.pools[0])),
    ]:
        with pytest.raises(ValueError, match=error):
            misuse()
