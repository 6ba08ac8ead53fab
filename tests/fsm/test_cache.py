"""The block allocator, the tiers' directory, and the sizing of tiers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvratchet.fsm.cache.allocator import Allocator
from kvratchet.fsm.cache.sizing import RankPool, Sizes
from kvratchet.fsm.cache.tiers import Tiers


def test_the_allocator_gives_all_or_nothing_and_refuses_a_double_free():
    allocator = Allocator(10)
    blocks = allocator.allocate(8)
    assert (allocator.allocate(3), allocator.available) == (None, 2)
    allocator.free(blocks[:4])
    with pytest.raises(ValueError, match="block 0 is not allocated"):
        allocator.free(blocks)
    assert allocator.available == 6


def serve(tiers, hashes, batch=100):
    """Run one prompt through the cache, finish every offload, and return the prompt's hits by tier."""
    allocation, transfer = tiers.acquire(len(hashes), hashes, onboard=True)
    if transfer:
        tiers.settle(transfer, ())
    tiers.publish(allocation, hashes[len(allocation.computed) :])
    tiers.release(allocation)
    while transfer := tiers.next_offload(batch):
        tiers.settle(transfer, ())
    return dict(allocation.hits)


def test_the_least_recently_used_chain_is_evicted_from_its_tail():
    tiers = Tiers({"device": 5})
    prompts = [[1, 2, 3], [7, 8], [7, 8], [9], [1, 2, 3]]
    assert [serve(tiers, prompt).get("device", 0) for prompt in prompts] == [0, 0, 2, 0, 2]


@pytest.mark.parametrize("batch", [1, 100])
def test_every_tier_evicts_a_chain_from_its_tail_whatever_the_batch_size(batch):
    tiers = Tiers({"device": 3, "host": 4, "disk": 5})
    for prompt in ([1, 2, 3], [7, 8], [9]):
        serve(tiers, prompt, batch)
    assert tiers.lookup([1, 2, 3]) == ["host", "disk"]
    assert serve(tiers, [1, 2, 3]) == {"host": 1, "disk": 1}


def test_a_hit_on_the_device_keeps_its_block_fresh_in_the_host():
    tiers = Tiers({"device": 2, "host": 3})
    for prompt in ([1], [2], [1], [3], [1], [4], [5]):
        serve(tiers, prompt)
    assert (tiers.lookup([1]), tiers.lookup([2])) == (["host"], [])


def test_a_prompt_passes_through_a_small_host_to_disk_and_a_small_tier_keeps_its_start():
    prompt = list(range(10))
    for sizes, found in [({"host": 2, "disk": 20}, 10), ({"host": 4}, 4)]:
        tiers = Tiers({"device": 10} | sizes)
        serve(tiers, prompt)
        tiers.acquire(10, (), onboard=True)
        assert len(tiers.lookup(prompt)) == found


def test_a_prefix_that_was_held_while_the_host_turned_over_is_offloaded_again():
    tiers = Tiers({"device": 4, "host": 5})
    serve(tiers, [1, 2])
    allocation, _ = tiers.acquire(2, [1, 2], onboard=True)
    for other in range(10, 20):
        serve(tiers, [other])
    tiers.release(allocation)
    serve(tiers, [30])
    tiers.acquire(4, (), onboard=True)
    assert tiers.lookup([1, 2]) == ["host"] * 2


def test_a_disk_that_never_gets_its_turn_does_not_keep_new_blocks_from_the_host():
    tiers = Tiers({"device": 2, "host": 8, "disk": 100})
    for block_hash in range(30):
        allocation, _ = tiers.acquire(1, (), onboard=True)
        tiers.publish(allocation, [block_hash])
        tiers.release(allocation)
        transfer = tiers.next_offload(1)
        assert transfer.copies[0].target == "host"
        tiers.settle(transfer, ())


def test_an_offload_leaves_most_of_the_device_to_new_prompts():
    tiers = Tiers({"device": 8, "host": 99})
    allocation, _ = tiers.acquire(8, (), onboard=True)
    tiers.publish(allocation, range(8))
    tiers.release(allocation)
    assert tiers.next_offload(100) and tiers.device.available == 6


STEPS = st.text("ab", min_size=1, max_size=4) | st.tuples(
    st.sampled_from(["release", "release", "settle", "settle", "settle", "fail", "damage", "new weights"]),
    st.integers(0, 3),
)


@settings(max_examples=300)
@given(
    st.lists(STEPS, min_size=20, max_size=80), st.sampled_from([{}, {"host": 9}, {"disk": 9}, {"host": 2, "disk": 9}])
)
def test_a_hit_holds_the_right_tokens_and_every_block_comes_back(steps, sizes):
    tiers, held, transfers, contents = Tiers({"device": 5} | sizes), {}, [], {}
    weights, weights_of = 0, {}

    def compute(allocation):
        hashes, hits = held[allocation], sum(allocation.hits.values())
        kv = [(hash, weights_of[allocation]) for hash in hashes]
        assert [contents["device", block] for block in allocation.blocks[:hits]] == kv[:hits]
        assert not {b for other in held if other is not allocation for b in other.blocks} & set(
            allocation.blocks[hits:]
        )
        contents.update({("device", block): h for block, h in zip(allocation.blocks, kv, strict=True)})
        tiers.publish(allocation, hashes[hits:])

    def end(transfer, fails):
        damaged = set()
        for copy in transfer.copies:
            for source, target in zip(copy.sources, copy.targets, strict=True):
                contents[copy.target, target] = "torn" if fails else contents[copy.source, source]
                damaged.update([source] * (contents[copy.source, source] == "damaged"))
        tiers.settle(transfer, None if fails else damaged)
        if transfer.is_onboarding() and transfer.owners[0] in held:
            compute(transfer.owners[0])

    def offload():
        if all(t.is_onboarding() for t in transfers) and (transfer := tiers.next_offload(2)):
            transfers.append(transfer)

    for step in steps:
        if isinstance(step, str):
            hashes = [int.from_bytes(step[: end + 1].encode()) for end in range(len(step))]
            if acquired := tiers.acquire(len(step), hashes, onboard=True):
                held[acquired[0]], weights_of[acquired[0]] = hashes, weights
                transfers.append(acquired[1]) if acquired[1] else compute(acquired[0])
        elif step[0] == "new weights":
            weights += 1
            tiers.clear()
            assert not any(cache.block_of for cache in tiers.caches.values())
        elif step[0] == "damage":
            contents["disk", step[1]] = "damaged"
        elif step[0] == "release" and held:
            allocation = list(held)[step[1] % len(held)]
            del held[allocation]
            tiers.release(allocation)
        elif transfers:
            end(transfers.pop(0), step[0] == "fail")
        offload()
    while transfers or held:
        end(transfers.pop(0), False) if transfers else tiers.release(held.popitem()[0])
        offload()
    assert all(cache.available == cache.total for cache in tiers.caches.values())


def plan(pools=((8, 600_000), (6, 400_000)), **sizes):
    unset = dict.fromkeys(Sizes.__struct_fields__)
    return Sizes(**unset | sizes).plan([RankPool(*pool) for pool in pools]).blocks


def test_sizing_takes_the_smallest_pool_sums_block_bytes_and_prefers_a_count_to_gigabytes():
    assert plan(host_gb=4.1, disk_gb=0.0129) == {"device": 6, "host": 4100, "disk": 12}
    assert plan(disk_gb=1, disk_blocks=7) == {"device": 6, "disk": 7}


@pytest.mark.parametrize(
    ("sizes", "error"),
    [
        ({}, "needs a tier: set host_gb, host_blocks, disk_gb or disk_blocks"),
        ({"host_blocks": 9, "disk_gb": 0.0009}, "disk_gb=0.0009 comes to 0 blocks of 1,000,000 bytes"),
        ({"host_gb": 1e9}, "host_gb=1000000000.0 comes to"),
        ({"host_gb": 0}, "host_gb must be a positive number"),
        ({"host_gb": float("nan")}, "host_gb must be"),
        ({"disk_blocks": 1.5}, "disk_blocks must be a positive whole number"),
        ({"host_blocks": 1, "pools": [(8, 1), (8, 0)]}, "the pool of rank 1 has 8 blocks of 0 bytes"),
    ],
)
def test_the_error_for_a_bad_size_names_the_setting(sizes, error):
    with pytest.raises(ValueError, match=error):
        plan(**sizes)
