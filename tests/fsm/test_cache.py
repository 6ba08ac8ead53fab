import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvratchet.fsm.cache.allocator import Allocator
from kvratchet.fsm.cache.prefix import PrefixCache


def test_the_allocator_gives_all_or_nothing_and_refuses_a_double_free():
    allocator = Allocator(10)
    blocks = allocator.allocate(8)
    assert (allocator.allocate(3), allocator.available) == (None, 2)
    allocator.free(blocks[:4])
    with pytest.raises(ValueError, match="block 0 is not allocated"):
        allocator.free(blocks)
    assert allocator.available == 6


def hits_of(cache, hashes):
    lease = cache.acquire(len(hashes), hashes, len(hashes))
    cache.publish(lease, len(hashes))
    cache.release(lease)
    return lease.hits


def test_the_least_recently_used_chain_is_evicted_from_its_tail():
    cache = PrefixCache(Allocator(5))
    prompts = [[1, 2, 3], [7, 8], [7, 8], [9], [1, 2, 3]]
    assert [hits_of(cache, prompt) for prompt in prompts] == [0, 0, 2, 0, 2]


@given(st.lists(st.text("ab", min_size=1, max_size=4) | st.integers(0, 3), max_size=40))
def test_a_hit_holds_the_right_tokens_and_every_block_comes_back(steps):
    cache, leases, contents = PrefixCache(Allocator(7)), [], {}
    for step in steps:
        if isinstance(step, int):
            if leases:
                cache.release(leases.pop(step % len(leases)))
            continue
        hashes = [int.from_bytes(step[: end + 1].encode()) for end in range(len(step))]
        if lease := cache.acquire(len(step), hashes, len(step)):
            assert [contents[block] for block in lease.blocks[: lease.hits]] == hashes[: lease.hits]
            assert not {b for other in leases for b in other.blocks} & set(lease.blocks[lease.hits :])
            contents.update(zip(lease.blocks, hashes, strict=True))
            cache.publish(lease, len(step))
            leases.append(lease)
    for lease in leases:
        cache.release(lease)
    assert cache.available == 7
