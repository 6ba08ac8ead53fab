"""Which workers get a request, and which requests wait."""

import json
from collections import Counter

import pytest
from clusters import add_worker, assigned, manual_cluster, submit_request
from sim_helpers import MessageInterceptor, Side

from kvratchet.runtime import RequestError, kv_affinity
from kvratchet.sim import Crash, InvariantError, Partition, Pause


def scores(coordinator):
    return {worker.name: worker.score for worker in coordinator.workers()}


def test_scores_are_motors_unless_weights_are_given():
    with manual_cluster("e", "p", "d") as (world, coordinator, workers):
        submit_request(coordinator, prompt=100, output=20, images=[(33, 64), (1, 1)])
        workers["d"].pause()
        add_worker(world, "u")
        submit_request(coordinator, "b", prompt=100, output=20)
        assert scores(coordinator) == {"e": 2 * 2 + 1, "p": 130, "d": 120, "u": 118}
    with manual_cluster("p", "d", kv_weights={"decode": 0.5}) as (_, coordinator, _):
        submit_request(coordinator, prompt=100, output=20)
        assert scores(coordinator) == {"p": 130, "d": 180}


def test_embeddings_go_from_encode_to_prefill_and_kv_from_there_to_decode():
    with manual_cluster("e", "p", "d") as (world, coordinator, workers):
        e, p, d = (Side(world, name) for name in "epd")
        assert assigned(submit_request(coordinator, "text", assign=False)) == ["p", "d"]
        request = submit_request(coordinator, images=[(64, 64)])
        encoding, prefilling, decoding = (workers[name].changes(1)[0] for name in "epd")
        assert encoding.image_tokens == 4 and encoding.receiver_args is decoding.sender_args is None
        assert json.loads(json.dumps(request.attempt.receiver_args("prefill"))) == prefilling.receiver_args
        encoding.sender(e.kv).send([1])
        prefilling.receiver(p.kv, [2]).wait(1)
        prefilling.sender(p.kv).send([2])
        decoding.receiver(d.kv, [3]).wait(1)
        decoding.finish()
        request.wait(1)
        assert d.holds([3], e, [1]) and "embeddings" in world.story("a")


def test_without_an_encode_worker_prefill_gets_the_images_and_nothing_to_receive():
    with manual_cluster("p", "d") as (world, coordinator, workers):
        submit_request(coordinator, images=[(64, 64)])
        with pytest.raises(ValueError, match="this prefill worker has nothing to receive"):
            workers["p"].changes(1)[0].receiver(Side(world, "p").kv, [0])


def test_union_takes_over_when_a_role_has_no_worker_or_only_one_that_has_failed_the_request():
    with manual_cluster("p", "d", "u") as (world, coordinator, _):
        request = submit_request(coordinator, assign=False)
        request.next_attempt().fail("no answer", role="decode")
        assert list(request.next_attempt(1).workers) == ["union"]
        assert assigned(submit_request(coordinator, "b", assign=False)) == ["p", "d"]
        world.inject(Crash(nodes=["d"]))
        world.run(7)
        assert assigned(submit_request(coordinator, "c", assign=False)) == ["u"]


def test_retries_go_to_every_other_worker_before_one_is_tried_again():
    with manual_cluster("u0", "u1", "u2", retries=3) as (_, coordinator, _):
        request, tried = submit_request(coordinator, assign=False), []
        with pytest.raises(RequestError, match=r"no answer \(attempt 4\)"):
            while attempt := request.next_attempt():
                tried += assigned(request)
                attempt.fail("no answer")
        assert len(set(tried[:3])) == 3 and tried[3] == tried[0]


def test_the_queue_is_served_in_order_refuses_clearly_and_has_room_again_after_a_cancellation():
    with manual_cluster(max_queue=2) as (world, coordinator, _):
        add_worker(world, "u", max_requests=1)
        a, b, c, refused = (submit_request(coordinator, id, assign=False) for id in "abcd")
        with pytest.raises(RequestError, match=r"queue_full: .* 2 requests \(max_queue\)"):
            refused.wait(0)
        b.cancel()
        e = submit_request(coordinator, "e", assign=False)
        a.attempt.finish()
        assert [request.state for request in (c, e)] == ["running", "queued"]
        add_worker(world, "u1")
        assert assigned(e) == ["u1"]


def test_a_request_that_waits_for_an_encode_worker_holds_up_no_text():
    with manual_cluster("d") as (world, coordinator, _):
        add_worker(world, "e", max_requests=1)
        requests = [submit_request(coordinator, id, images=[(1, 1)] * (id < 2), assign=False) for id in range(3)]
        add_worker(world, "p")
        assert [request.state for request in requests] == ["running", "queued", "running"]
        requests[0].attempt.release("encode")
        assert assigned(requests[1]) == ["e", "p", "d"]


def test_ties_break_by_seed_and_not_by_who_registered_first():
    def order(seed, names):
        with manual_cluster(*names, seed=seed) as (_, coordinator, _):
            return tuple(assigned(submit_request(coordinator, id, assign=False), "union") for id in range(4))

    names = ["u0", "u1", "u2", "u3"]
    orders = [order(seed, names) for seed in range(12)]
    assert orders == [order(seed, names[::-1]) for seed in range(12)]
    assert {first for first, *_ in orders} == set(names) and all(len(set(each)) == 4 for each in orders)


def test_a_policy_of_ones_own_chooses_and_one_that_misbehaves_fails_only_its_request():
    def by_tenant(workers, demand):
        return "u0" if demand.task.id == "bad" else {w.name.encode(): w for w in workers}[demand.task.payload]

    with (
        pytest.raises(InvariantError, match="a raised KeyError"),
        manual_cluster(policy=by_tenant) as (world, coordinator, _),
    ):
        raising, queued = (
            submit_request(coordinator, "a", payload=b"nobody"),
            submit_request(coordinator, "b", payload=b"u0"),
        )
        add_worker(world, "u0")
        add_worker(world, "u1")
        assert "KeyError" in raising.failure.message and assigned(queued) == ["u0"]
        assert "one of the workers that it is given" in submit_request(coordinator, "bad").failure.message
        assert assigned(submit_request(coordinator, "c", payload=b"u0")) == ["u0"]


def caching(world, count=4):
    return {f"u{index}": add_worker(world, f"u{index}", block_tokens=10) for index in range(count)}


def route(coordinator, id, hashes):
    with submit_request(coordinator, id, prompt=10 * len(hashes), block_hashes=hashes, assign=False) as request:
        return assigned(request, "union")


def test_affinity_follows_the_longest_prefix_until_it_is_evicted_or_its_worker_is_too_busy():
    with manual_cluster(policy=kv_affinity(cache_credit=1)) as (world, coordinator, _):
        workers = caching(world)
        workers["u1"].report_cache(stored=[1, 2])
        workers["u2"].report_cache(stored=[1, 2, 3, 4])
        world.run(0.01)
        assert route(coordinator, "a", [1, 2, 3, 4, 5]) == "u2"
        workers["u2"].report_cache(evicted=[2])
        world.run(0.01)
        request = submit_request(coordinator, "b", prompt=50, block_hashes=[1, 2, 3, 4, 5], assign=False)
        assert assigned(request) == ["u1"]
        assert [worker.tokens for worker in coordinator.workers()] == [0, 30, 0, 0]
        assert route(coordinator, "c", [1, 2, 8, 9, 10]) == "u2"
        assert route(coordinator, "d", [1, 2, 3, 4, 5]) == "u1"  # It is computing this very prompt.


@pytest.mark.parametrize("shared", [1, 50])
def test_requests_that_come_one_at_a_time_and_all_begin_alike_do_not_pile_onto_one_worker(shared):
    with manual_cluster(policy="kv-affinity") as (world, coordinator, _):
        workers, served = caching(world), {}
        for id in range(100):
            hashes = [*range(shared), 1000 + id]
            served[id] = route(coordinator, id, hashes)
            workers[served[id]].report_cache(stored=hashes)
            world.run(0.01)
        assert max(Counter(served.values()).values()) <= 28
        assert all(route(coordinator, f"{id}-again", [*range(shared), 1000 + id, 7]) == served[id] for id in (3, 9, 50))


def test_decode_workers_that_other_prefill_workers_are_sending_to_are_spared():
    with manual_cluster("p0", "p1", "d0", "d1", policy="kv-affinity") as (_, coordinator, _):
        pairs = {
            tuple(assigned(submit_request(coordinator, id, prompt=p, assign=False)))
            for id, p in enumerate([90, 40, 30, 99, 9])
        }
        assert len(pairs) == 2


@pytest.mark.parametrize("upset", ["last report lost", "earlier report lost", "registered anew"])
def test_the_index_catches_up_by_itself(upset):
    with manual_cluster(policy="kv-affinity") as (world, coordinator, _):
        workers = caching(world)
        MessageInterceptor(world).lose("CacheNews")
        workers["u3"].report_cache(stored=[1, 2])
        if upset == "earlier report lost":
            workers["u3"].report_cache(stored=[9])
        elif upset == "registered anew":
            world.inject(Partition(nodes=["u3"], for_s=70))
        world.run({"last report lost": 32, "earlier report lost": 1.1, "registered anew": 85}[upset])
        assert [route(coordinator, id, [1, 2]) for id in range(3)] == ["u3"] * 3


@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize(("device", "host", "disk", "chosen"), [(4, 5, 8, 0), (2, 4, 8, 1), (1, 2, 8, 2)])
def test_a_cached_block_counts_for_less_in_a_slower_tier(device, host, disk, chosen, lost):
    with manual_cluster(policy="kv-affinity") as (world, coordinator, _):
        workers = caching(world)
        MessageInterceptor(world).lose("CacheNews", times=3 * lost)
        for name, tier, blocks in [("u0", "device", device), ("u1", "host", host), ("u2", "disk", disk)]:
            workers[name].report_cache(stored=range(blocks), tier=tier)
        world.run(32)
        assert route(coordinator, "a", list(range(8))) == f"u{chosen}"


def test_a_worker_that_wakes_to_many_questions_about_its_cache_sends_it_once():
    with manual_cluster(policy="kv-affinity") as (world, _, _):
        worker, interceptor = caching(world, 1)["u0"], MessageInterceptor(world)
        interceptor.lose("CacheNews")
        for block in (1, 2):
            worker.report_cache(stored=[block])
        world.inject(Pause(nodes=["u0"], for_s=30))
        interceptor.delay("CacheNews", 0, times=50)
        world.run(40)
        assert interceptor.caught == ["CacheNews"] * 2


def test_a_retry_waits_for_a_worker_that_is_only_full_and_holds_up_nobody():
    with manual_cluster() as (world, coordinator, _):
        add_worker(world, "u-good", max_requests=1)
        busy = submit_request(coordinator, "busy", assign=False)
        add_worker(world, "u-bad", max_requests=1)
        unlucky, behind = submit_request(coordinator, assign=False), submit_request(coordinator, "b", assign=False)
        unlucky.attempt.fail("out of memory")
        behind.attempt.finish()
        world.run(30)
        assert unlucky.state == "queued" and assigned(submit_request(coordinator, "c", assign=False)) == ["u-bad"]
        busy.attempt.finish()
        assert assigned(unlucky) == ["u-good"] and unlucky.attempts == 2
