"""A tiered cache with two real ranks, each of which has eight device blocks of 32 KiB in torch tensors."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio
import numpy as np
import pytest
import torch
from helpers import filled

from kvratchet.runtime import CacheWorker, Node, TieredCache, WorkerError, WorkerGroup, block_hashes

BLOCK_BYTES = 32 * 1024
PROMPT = block_hashes(range(100), 16)


class Engine:
    def __init__(self, cache, ranks):
        self.cache, self.ranks = cache, ranks

    def serve(self, hashes):
        """Return the tiers that the prompt's hits came from, and each rank's digests of its blocks."""
        with self.cache.acquire(len(hashes), hashes, timeout=30) as lease:
            self.ranks.call("compute", {"blocks": lease.blocks[lease.wait(30) :]})
            digests = self.ranks.call("digests", {"blocks": lease.blocks})
            lease.publish(hashes)
            return lease.hits_by_tier, digests

    def overwrite(self):
        self.cache.flush(30)
        with self.cache.acquire(8) as lease:
            self.ranks.call("compute", {"blocks": lease.blocks})


@contextmanager
def started(directory, **sizes):
    with Node("scheduler") as node, TieredCache(node, world_size=2, **sizes) as cache:
        arguments = {"leader": node.address, "directory": str(directory)}
        with WorkerGroup.launch("cache_ranks:create", world_size=2, arguments=arguments) as ranks:
            cache.wait(60)
            yield Engine(cache, ranks)


def test_kv_goes_through_host_to_disk_and_comes_back_the_same_unless_it_was_damaged(tmp_path):
    with started(tmp_path, host_blocks=2, disk_gb=0.001) as engine:
        assert engine.cache.stats().size == {"device": 8, "host": 2, "disk": 15}
        _, computed = engine.serve(PROMPT)
        engine.overwrite()
        assert len(set(computed[0] + computed[1])) == 12
        assert engine.serve(PROMPT) == ({"disk": 4, "host": 2}, computed)

        engine.overwrite()
        engine.serve(block_hashes(range(32), 16, salt="to push it out of the host"))
        engine.overwrite()
        with open(engine.ranks.call("disk")[1], "r+b") as disk:
            disk.seek(4 * BLOCK_BYTES - 5)
            disk.write(b"wrong")
        hits, digests = engine.serve(PROMPT)
        assert hits == {"disk": 3} and [each[:3] for each in digests] == [each[:3] for each in computed]
        assert engine.cache.stats().damaged == 1 and not list(tmp_path.iterdir())


@pytest.fixture
def small_disk(tmp_path):
    """1 MiB, mounted in a namespace of its own."""
    script = 'mount -t tmpfs -o size=1m none "$0" && echo mounted && read _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("unshare cannot mount a file system here")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


@pytest.mark.slow
def test_a_disk_that_is_too_small_fails_the_start_and_names_the_setting(small_disk):
    error = "cannot allocate this rank's 1,310,720 bytes of disk_blocks=40: .*No space left"
    with pytest.raises(WorkerError, match=error) as caught, started(small_disk, disk_blocks=40):
        pass
    assert sorted(caught.value.failures) == [0, 1]


@pytest.mark.slow
def test_a_disk_that_fills_up_later_costs_only_hits_and_serves_again_once_it_has_room(small_disk):
    with started(small_disk, disk_blocks=12) as engine:
        os.truncate(engine.ranks.call("disk")[0], 0)  # As on a copy-on-write file system, no space is reserved.
        with suppress(OSError):
            (small_disk / "filler").write_bytes(bytes(2**20))
        _, computed = engine.serve(PROMPT)
        with pytest.raises(WorkerError, match="No space left") as caught:
            engine.cache.flush(30)
        assert list(caught.value.failures) == [0] and engine.cache.stats().cached["disk"] == 0

        (small_disk / "filler").unlink()
        assert engine.serve(PROMPT) == ({"device": 6}, computed)
        engine.overwrite()
        assert engine.serve(PROMPT) == ({"disk": 6}, computed)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["pwritev", "preadv"])
def test_a_rank_killed_in_the_middle_of_a_transfer_is_reported_at_once(tmp_path, call):
    with started(tmp_path, disk_blocks=12, transfer_timeout=100) as engine:
        engine.ranks.call("die_in", {"call": call, "on": 1})
        with pytest.raises(WorkerError, match="rank 1 was lost"):
            engine.serve(PROMPT)
            engine.overwrite()
            engine.serve(PROMPT)
        stats = engine.cache.stats()
        assert (stats.failed_transfers, stats.cached["disk"], stats.hits["disk"]) == (1, 6 * (call == "preadv"), 0)
        with pytest.raises(WorkerError, match="rank 1 was lost"):
            engine.cache.acquire(1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cache_can_be_awaited_and_a_block_may_have_more_tensors_than_one_system_call_takes(backend, tmp_path):
    layers = filled(2 * 1500, 8).reshape(1500, 2, 8)
    computed = layers[:, 0].copy()

    async def main():
        async with Node("engine") as node, TieredCache(node, disk_blocks=4) as cache:
            worker = CacheWorker(node, node.register("kv", list(layers)), leader=node.address, directory=tmp_path)
            await worker.wait_async(30)
            await cache.wait_async(30)
            with await cache.acquire_async(1) as lease:
                lease.publish([7])
            with await cache.acquire_async(2, timeout=30):
                layers[:] = 0
            await cache.flush_async(30)
            with await cache.acquire_async(1, [7]) as lease:
                assert await lease.wait_async(30) == 1 and np.array_equal(layers[:, lease.blocks[0]], computed)
            await worker.aclose()

    anyio.run(main, backend=backend)


def test_a_host_tier_that_memory_cannot_hold_names_the_setting():
    with Node("engine") as node, TieredCache(node, host_gb=200_000) as cache:
        CacheWorker(node, node.register("kv", np.zeros((1, 2**24), np.uint8)), leader=node.address)
        with pytest.raises(WorkerError, match=r"cannot allocate .* of host_gb=200000"):
            cache.wait(30)


def test_a_hash_stands_for_every_token_before_it_and_for_the_salt():
    tokens = [5, 6, 7, 8, 9]
    hashes = block_hashes(tokens, 2)
    assert (
        hashes
        == block_hashes(torch.tensor(tokens, dtype=torch.int32), 2)
        == [14078954114451670310, 2006687936484189216]
    )
    assert block_hashes([5, 6, 7, 0], 2)[0] == hashes[0] and block_hashes([], 2) == []
    assert not set(hashes) & {*block_hashes([0, 6, 7, 8], 2), *block_hashes(tokens, 2, salt="lora")}
    for bad in ("text", [[1, 2]], [1.5]):
        with pytest.raises(TypeError, match="token ids"):
            block_hashes(bad, 2)


@pytest.mark.slow
def test_clearing_empties_every_tier_and_keeps_out_what_open_leases_publish(tmp_path):
    with started(tmp_path, host_blocks=2, disk_gb=0.001) as engine:
        engine.serve(PROMPT[:4])
        engine.cache.flush(30)
        assert all(engine.cache.stats().cached.values())
        with engine.cache.acquire(len(PROMPT), PROMPT) as lease:
            engine.cache.clear()
            assert lease.wait(30) == 4
            lease.publish(PROMPT)
        engine.cache.flush(30)
        stats = engine.cache.stats()
        assert not any(stats.cached.values()) and stats.available == 8
        assert engine.serve(PROMPT)[0] == {} and engine.serve(PROMPT)[0] == {"device": 6}


def test_a_cache_refuses_blocks_that_are_not_contiguous():
    with Node("engine") as node, pytest.raises(ValueError, match="whose blocks are contiguous"):
        CacheWorker(node, node.register("kv", torch.zeros(2, 8, 4).transpose(0, 1)), leader=node.address)


def test_a_receiver_still_refuses_blocks_that_leases_share_after_a_clear():
    with Node("engine") as node, TieredCache(node, host_blocks=4) as cache:
        CacheWorker(node, pool := node.register("kv", filled()), leader=node.address)
        cache.wait(30)
        with cache.acquire(1) as first:
            first.publish([7])
            with cache.acquire(1, [7]) as second, pytest.raises(ValueError, match="other prompts may share"):
                cache.clear()
                node.receiver(1, pool, second.blocks, source=node.address)
