"""The modelled engines, against figures worked out on paper."""

import pytest

from kvratchet.sim.cluster import Cluster, make_world
from kvratchet.sim.scenario import Cache, Model, Network, Routing, Scenario, Timing, WorkerPool
from kvratchet.sim.trace import Arrival, Trace


def cluster(arrivals, prefill=(), decode=(), policy="round-robin", cache=None):
    scenario = Scenario(
        model=Model(block_tokens=100, kv_bytes_per_token=1000),
        network=Network(latency_us=0, gigabytes_per_second=1),
        routing=Routing(policy=policy),
        prefill=WorkerPool(**{"workers": 1, "timing": Timing(step_ms=100), **dict(prefill)}),
        decode=WorkerPool(**{"workers": 1, "timing": Timing(step_ms=10), **dict(decode)}),
        cache=cache,
    )
    trace = Trace(arrivals, 100)
    return Cluster(scenario, trace, make_world(scenario, trace, seed=0))


def serve(*arguments, **options):
    run = cluster(*arguments, **options).run()
    assert not run.violations
    return run.served


def ms(seconds):
    return pytest.approx(seconds * 1000, abs=1e-3)


def test_a_long_prompt_is_chunked_then_moved_then_decoded():
    timing = Timing(step_ms=100, prefill_token_ms=0.01)
    [served] = serve([Arrival(0, 2500, 5)], prefill={"max_batch_tokens": 1000, "timing": timing})
    assert ms(served.ttft_s) == 3 * 100 + 25 + 2.5 + 10
    assert ms(served.e2e_s - served.ttft_s) == 40


def test_decode_steps_grow_with_the_context():
    timing = Timing(step_ms=10, sequence_ms=1, context_token_ms=0.01)
    [served] = serve([Arrival(0, 100, 50)], decode={"timing": timing})
    assert ms(served.e2e_s - served.ttft_s) == sum(11 + 0.01 * (100 + step) for step in range(1, 50))


def test_a_sequence_joins_the_batch_at_the_end_of_a_step():
    first, second = serve([Arrival(0, 100, 100), Arrival(0.203, 100, 1)])
    assert ms(first.ttft_s) == 110.1
    assert ms(second.ttft_s + 0.203) == 310.1 + 10


def test_a_repeated_prefix_is_not_computed_again_except_for_its_last_token():
    arrivals = [
        Arrival(0, 300, 1, (1, 2, 3)),
        Arrival(1, 350, 1, (1, 2, 3, 4)),
        Arrival(2, 300, 1, (1, 2, 3)),
    ]
    assert [served.cached_tokens for served in serve(arrivals)] == [0, 300, 200]


@pytest.mark.parametrize(("tier", "onboarding_ms"), [("host", 30), ("disk", 300)])
def test_an_evicted_prefix_comes_back_from_a_tier_at_that_tiers_speed(tier, onboarding_ms):
    cache = Cache(**{f"{tier}_blocks": 20}, host_gigabytes_per_second=0.01, disk_gigabytes_per_second=0.001)
    arrivals = [Arrival(0, 350, 1, (1, 2, 3)), Arrival(1, 400, 1, (5, 6, 7, 8)), Arrival(2, 350, 1, (1, 2, 3))]
    first, _, again = serve(arrivals, prefill={"blocks": 4}, cache=cache)
    assert again.cached == {tier: 300}
    assert again.ttft_s - first.ttft_s == pytest.approx(onboarding_ms / 1000, abs=0.0011)


def test_a_trace_whose_ids_repeat_within_a_prompt_is_served():
    assert [s.cached_tokens for s in serve([Arrival(at, 350, 1, (4, 4, 4)) for at in (0, 1)])] == [0, 300]


@pytest.mark.parametrize("limit", [{"blocks": 10}, {"max_sequences": 1}])
def test_a_full_decode_worker_makes_the_next_request_wait(limit):
    first, second = serve([Arrival(0, 700, 100), Arrival(0, 700, 100)], decode=limit)
    assert second.ttft_s > first.e2e_s and second.attempts == 1


def test_a_request_that_can_never_fit_is_refused_at_once():
    [served] = serve([Arrival(0, 1001, 1)], decode={"blocks": 10})
    assert (served.attempts, served.failure.message) == (1, "it needs 11 blocks, and a decode worker has 10")


def test_least_load_goes_round_a_long_prompt_and_round_robin_does_not():
    arrivals = [Arrival(0, 50_000, 1), Arrival(0.2, 100, 1), Arrival(0.4, 100, 1)]
    pool = {"workers": 2, "max_batch_tokens": 1000}
    assert serve(arrivals, pool, policy="least-load")[2].ttft_s < 0.2
    assert serve(arrivals, pool, policy="round-robin")[2].ttft_s > 4


def test_the_work_of_a_run_does_not_follow_generated_tokens():
    def steps(output_tokens):
        arrivals = [Arrival(index / 10, 100, output_tokens) for index in range(10)]
        simulated = cluster(arrivals, decode={"timing": Timing(step_ms=100 / output_tokens), "blocks": 20_000})
        simulated.run()
        return next(simulated.world._scheduler._serial)

    assert steps(100_000) < 1.2 * steps(10)
