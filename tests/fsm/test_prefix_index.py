"""The coordinator's index of which workers have which blocks."""

from hypothesis import given
from hypothesis import strategies as st

from kvratchet.fsm.cache.index import PrefixIndex

WORKERS = "abc"
CHAINS = st.builds(
    lambda first, more: [0, *range(first, first + more)], st.sampled_from([10, 20, 30]), st.integers(0, 4)
)
STEPS = st.lists(st.tuples(st.sampled_from(["store", "store", "evict", "forget"]), st.sampled_from(WORKERS), CHAINS))


@given(STEPS, CHAINS, st.sampled_from([0, 4, 100]))
def test_the_index_stays_within_its_limit_and_matches_what_it_holds(steps, prompt, limit):
    index, truth = PrefixIndex(limit), {worker: set() for worker in WORKERS}
    for step, worker, chain in steps:
        if step == "store":
            index.store(worker, chain)
            truth[worker].update(chain)
        elif step == "evict":
            index.evict(worker, chain[-2:])
            truth[worker].difference_update(chain[-2:])
        else:
            index.forget(worker)
            truth[worker].clear()
        assert index.size == sum(len(index.blocks_of(worker)) for worker in WORKERS) <= limit
    match = index.match(prompt)
    for worker in WORKERS:
        held = index.blocks_of(worker)
        assert held == truth[worker] if limit == 100 else held <= truth[worker]
        leading = next((at for at, block in enumerate(prompt) if block not in held), len(prompt))
        assert match.blocks_on(worker) == leading and (worker in match.holders) == bool(leading)


def test_a_full_index_forgets_the_tail_of_the_least_recently_used_chain():
    index = PrefixIndex(6)
    index.store("a", [1, 2, 3])
    index.store("a", [4, 5, 6])
    index.match([1, 2, 3])
    index.store("b", [7])
    assert index.blocks_of("a") == {1, 2, 3, 4, 5}
