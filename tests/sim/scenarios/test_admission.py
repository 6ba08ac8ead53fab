"""Which workers may serve a request, and what becomes of requests under overload."""

from collections import Counter

import pytest
from clusters import add_worker, assigned, manual_cluster, submit_request

from kvratchet.sim.engines import Timing
from kvratchet.sim.planning import simulate
from kvratchet.sim.planning.paths import replay
from kvratchet.sim.planning.scenario import Model, Routing, Scenario, WorkerPool
from kvratchet.sim.traces.trace import Arrival, Trace


def routes(coordinator, count=8, **options):
    """Return the workers of some requests that are under way together."""
    options = {"disaggregate": "auto", "assign": False} | options
    requests = [submit_request(coordinator, f"{options}{id}", **options) for id in range(count)]
    found = {"+".join(assigned(request)) if request.attempt else "queued" for request in requests}
    for request in requests:
        request.cancel()
    return found


@pytest.mark.parametrize("value", ["never", "Auto", None])
def test_a_misspelt_disaggregate_is_refused_and_not_taken_for_true_or_false(value):
    with manual_cluster() as (_, coordinator, _), pytest.raises(ValueError, match="disaggregate is True, False or"):
        submit_request(coordinator, disaggregate=value)


def test_a_request_goes_only_to_workers_of_its_model_and_of_its_list():
    with manual_cluster() as (world, coordinator, _):
        for name, models in (("u0", ["a"]), ("u1", ["a", "alias"]), ("u2", ["b"])):
            add_worker(world, name, models=models)
        assert routes(coordinator, model="a") == {"u0", "u1"}
        assert routes(coordinator, model="alias") == routes(coordinator, model="a", workers=["u1", "u2"]) == {"u1"}
        assert routes(coordinator, model="c") == {"queued"}
        with pytest.raises(ValueError, match="workers is empty"):
            routes(coordinator, workers=[])


def test_a_model_without_workers_holds_up_no_other():
    with manual_cluster() as (world, coordinator, _):
        add_worker(world, "u", models=["a"], max_requests=1)
        first, absent, second = (submit_request(coordinator, i, model=m, assign=False) for i, m in enumerate("aba"))
        first.attempt.finish()
        assert (absent.state, second.state) == ("queued", "running")


def test_only_workers_with_compatible_kv_are_paired():
    with manual_cluster() as (world, coordinator, _):
        for name, kv_format in {"p0": "x", "p1": "y", "p2": "z", "d0": "x", "d1": "y", "d2": "w"}.items():
            add_worker(world, name, kv_format=kv_format)
        assert routes(coordinator) == {"p0+d0", "p1+d1"}


def test_a_decode_worker_computes_a_prompt_that_is_short_or_mostly_cached_or_has_no_prefill_worker():
    with manual_cluster("p", policy="kv-affinity", local_prefill_tokens=30) as (world, coordinator, workers):
        add_worker(world, "d", can_prefill=True, block_tokens=10).report_cache(stored=range(7))
        world.run(0.01)
        assert routes(coordinator, prompt=30) == routes(coordinator, prompt=500, disaggregate=False) == {"d"}
        assert routes(coordinator, prompt=31) == routes(coordinator, prompt=101, block_hashes=range(10)) == {"p+d"}
        assert routes(coordinator, prompt=100, block_hashes=range(10)) == {"d"}
        workers["p"].pause()
        world.run(0.01)
        assert routes(coordinator, prompt=500) == {"d"}
        assert routes(coordinator, prompt=1, disaggregate=True) == {"queued"}  # Its router expects a prefill worker.


def test_a_long_prompt_waits_for_a_full_prefill_worker_but_not_for_one_that_has_failed_it():
    with manual_cluster(local_prefill_tokens=0) as (world, coordinator, _):
        add_worker(world, "p", max_requests=1), add_worker(world, "d", can_prefill=True)
        assert routes(coordinator, count=2) == {"p+d", "queued"}
        (request := submit_request(coordinator, assign=False, disaggregate="auto")).attempt.fail(
            "out of memory", role="prefill"
        )
        world.run(1)
        assert assigned(request) == ["d"] and request.attempt.receiver_args("decode") is None


def test_a_decode_worker_that_cannot_prefill_never_serves_alone():
    with manual_cluster("d") as (_, coordinator, _):
        assert routes(coordinator, prompt=1) == routes(coordinator, disaggregate=False) == {"queued"}


def test_the_last_worker_of_a_model_is_not_taken_out_for_the_sake_of_another_models():
    with manual_cluster(retries=0) as (world, coordinator, _):
        add_worker(world, "u0", models=["a"]), add_worker(world, "u1", models=["b"])
        for id in range(6):
            submit_request(coordinator, id, prompt=id, model="a", assign=False).attempt.fail("broken")
        assert all(worker.serving for worker in coordinator.workers())


def test_the_queue_is_served_by_priority_and_a_full_one_drops_its_lowest():
    with manual_cluster(max_queue=3) as (world, coordinator, _):
        add_worker(world, "u", max_requests=1)
        priorities = {"running": 9, "low": 5, "plain": 0, "later": 0, "urgent": -1}
        requests = [submit_request(coordinator, id, priority=p, assign=False) for id, p in priorities.items()]
        order = []
        while running := [request for request in requests if request.state == "running"]:
            order.append(running[0].id)
            running[0].attempt.finish()
        assert order == ["running", "urgent", "plain", "later"] and requests[1].failure.code == "queue_full"


@pytest.mark.slow
@pytest.mark.parametrize("roles", [["union"], ["prefill", "decode"]])
def test_under_overload_the_excess_is_refused_early_and_the_workers_stay_busy(roles):
    def run(max_wait_s):
        pool = WorkerPool(workers=2, max_sequences=8, blocks=100, timing=Timing(step_ms=20))
        model, routing = Model(block_tokens=16, kv_bytes_per_token=1), Routing(max_wait_s=max_wait_s)
        trace = Trace.of([Arrival(index / 50, 100, 50) for index in range(3000)], 16)  # Three times the capacity.
        outcome = replay(Scenario(model=model, routing=routing, **dict.fromkeys(roles, pool)), trace)
        served = outcome.served
        refused = served[[failure is not None for failure in served.failure]]
        waits = sorted(refused.ended_at - outcome.started_at - refused.arrival_s)
        done = served[served.ttft_s > 0]
        return len(done) / max(done.arrival_s + done.e2e_s), max(done.ttft_s), waits

    (capacity, longest, _), (rate, ttft_s, waits) = run(None), run(4)
    assert longest > 60 and ttft_s < 8 and rate > 0.95 * capacity
    assert waits[int(0.9 * len(waits))] < 0.5


def test_a_quick_worker_is_not_held_to_a_short_queue():
    pool = WorkerPool(workers=1, max_sequences=4000, blocks=10**5, max_batch_tokens=10**6, timing=Timing(step_ms=50))
    trace = Trace.of([Arrival(0, 10, 100)] * 3000, 16)
    summary = simulate(trace, Scenario(routing=Routing(max_wait_s=10), union=pool))
    assert summary["failed"] == 0 and summary["ttft_ms"]["p99"] < 1500


@pytest.mark.parametrize("gap_s", [0, 5], ids=["at once", "one after another"])
@pytest.mark.parametrize("roles", [["union"], ["prefill", "decode"]])
def test_the_samples_of_one_prompt_go_to_one_worker(gap_s, roles):
    trace = Trace.of([Arrival(index * gap_s, 16_001, 10, range(1000)) for index in range(8)], 16)
    pools = dict.fromkeys(roles, WorkerPool(workers=8, blocks=10**4, timing=Timing(step_ms=20)))
    summary = simulate(trace, Scenario(model=Model(block_tokens=16), routing=Routing(policy="kv-affinity"), **pools))
    assert summary["prefix_hit_ratio"] == pytest.approx(7 / 8, abs=0.001)


def test_an_estimated_cache_keeps_the_latest_prompts_that_fit_until_the_reports_are_complete():
    def cached(id, hashes):
        request = submit_request(coordinator, id, prompt=10 * len(hashes), block_hashes=hashes, assign=False)
        tokens = 10 * len(hashes) - coordinator.workers()[0].tokens
        request.attempt.finish()
        return tokens

    with manual_cluster(policy="kv-affinity") as (world, coordinator, _):
        (worker := add_worker(world, "u", block_tokens=10)).estimate_cache(50)
        world.run(0.01)
        assert [cached("a", [1, 2, 3]), cached("b", [1, 2, 3, 4]), cached("c", [7, 8, 9])] == [0, 30, 0]
        assert cached("d", [1, 2, 3, 4]) == 20
        worker.estimate_cache(0)
        world.run(0.01)
        assert [cached("e", [1, 2]), cached("f", [1, 2])] == [0, 0]


def test_turns_stay_on_their_worker_while_a_shared_system_prompt_is_spread():
    with manual_cluster(policy="kv-affinity") as (world, coordinator, _):
        for index in range(4):
            add_worker(world, f"u{index}", block_tokens=10).estimate_cache(10**6)
        world.run(0.01)
        homes = {}
        for turn in range(1, 9):
            for chat in range(40):
                hashes = [*range(50), *(1000 * (chat + 1) + block for block in range(3 * turn))]
                options = {"prompt": 10 * len(hashes), "block_hashes": hashes, "assign": False}
                request = submit_request(coordinator, f"{chat}.{turn}", **options)
                assert homes.setdefault(chat, assigned(request, "union")) == assigned(request, "union")
                request.attempt.finish()
        assert min(Counter(homes.values()).values()) >= 8 and len(set(homes.values())) == 4
