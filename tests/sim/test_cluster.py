"""The modelled engines, against figures worked out on paper."""

import random

import numpy as np
import pytest

from kvratchet.sim import Crash, Hang, Pause
from kvratchet.sim.engines import Timing
from kvratchet.sim.engines.batch import BatchScheduler
from kvratchet.sim.planning.cluster import Cluster
from kvratchet.sim.planning.scenario import Cache, Model, Network, Routing, Scenario, WorkerPool
from kvratchet.sim.traces.trace import Arrival, Trace


def pool(step_ms, **others):
    return WorkerPool(**{"workers": 1, "timing": Timing(step_ms=step_ms), **others})


def cluster(arrivals, prefill=(), decode=(), policy="round-robin", concurrency=None, **others):
    """A block is 100 tokens, and takes 0.1 ms to move."""
    split = {} if "union" in others else {"prefill": pool(100, **dict(prefill)), "decode": pool(10, **dict(decode))}
    scenario = Scenario(
        model=Model(block_tokens=100, kv_bytes_per_token=1000, embedding_bytes_per_token=500),
        network=Network(latency_us=0, gigabytes_per_second=1),
        routing=Routing(policy=policy),
        **split | others,
    )
    return Cluster(scenario, Trace.of(arrivals, 100), concurrency=concurrency)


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
    assert serve(arrivals)["device"].tolist() == [0, 300, 200]


@pytest.mark.parametrize(("tier", "onboarding_ms"), [("host", 30), ("disk", 300)])
def test_an_evicted_prefix_comes_back_from_a_tier_at_that_tiers_speed(tier, onboarding_ms):
    cache = Cache(**{f"{tier}_blocks": 20}, host_gigabytes_per_second=0.01, disk_gigabytes_per_second=0.001)
    arrivals = [Arrival(0, 350, 1, (1, 2, 3)), Arrival(1, 400, 1, (5, 6, 7, 8)), Arrival(2, 350, 1, (1, 2, 3))]
    first, _, again = serve(arrivals, prefill={"blocks": 4}, cache=cache)
    assert (again["device"], again[tier]) == (0, 300)
    assert again.ttft_s - first.ttft_s == pytest.approx(onboarding_ms / 1000, abs=0.0011)


def test_a_trace_whose_ids_repeat_within_a_prompt_is_served():
    assert serve([Arrival(at, 350, 1, (4, 4, 4)) for at in (0, 1)])["device"].tolist() == [0, 300]


@pytest.mark.parametrize("limit", [{"blocks": 10}, {"max_sequences": 1}])
def test_a_full_decode_worker_makes_the_next_request_wait(limit):
    first, second = serve([Arrival(0, 700, 100), Arrival(0, 700, 100)], decode=limit)
    assert second.ttft_s > first.e2e_s and second.attempts == 1


def test_a_request_that_can_never_fit_is_refused_at_once():
    [served] = serve([Arrival(0, 1001, 1)], decode={"blocks": 10})
    assert (served.attempts, served.failure.message) == (0, "it needs 11 blocks, and its decode worker has 10")


def test_least_load_goes_round_a_long_prompt_and_round_robin_does_not():
    arrivals = [Arrival(0, 50_000, 1), Arrival(0.2, 100, 1), Arrival(0.4, 100, 1)]
    two = {"workers": 2, "max_batch_tokens": 1000}
    assert serve(arrivals, two, policy="least-load")[2].ttft_s < 0.2
    assert serve(arrivals, two, policy="round-robin")[2].ttft_s > 4


def test_the_work_of_a_run_does_not_follow_generated_tokens():
    def steps(output_tokens):
        arrivals = [Arrival(index / 10, 100, output_tokens) for index in range(10)]
        simulated = cluster(arrivals, decode={"timing": Timing(step_ms=100 / output_tokens), "blocks": 20_000})
        simulated.run()
        return next(simulated.world._impl.scheduler._serial)

    assert steps(100_000) < 1.2 * steps(10)


def test_a_union_worker_gives_the_first_token_with_the_prompt_and_mixes_prompts_into_its_steps():
    timing = Timing(step_ms=10, prefill_token_ms=0.1, sequence_ms=1)
    first, second = serve([Arrival(0, 100, 4), Arrival(0.025, 300, 1)], union=pool(0, timing=timing))
    assert ms(first.ttft_s) == 20 and ms(first.e2e_s) == 20 + 11 + 41 + 11
    assert ms(second.ttft_s) == 20 + 11 + 41 - 25


def test_attention_costs_each_pair_of_tokens_once_however_the_prompt_is_chunked():
    timing = Timing(attention_pair_ms=0.001)
    for chunk in (1000, 64):
        [served] = serve([Arrival(0, 1000, 1)], union=pool(0, timing=timing, max_batch_tokens=chunk))
        assert ms(served.ttft_s) == 1000 * 999 / 2 * 0.001


def test_when_kv_runs_out_the_newest_is_preempted_and_computes_again_what_was_evicted():
    """Each grows from one block to three, and there are four. The second keeps one of its two, in the cache."""
    timing = Timing(step_ms=1, prefill_token_ms=0.01)
    first, second = serve([Arrival(0, 100, 151)] * 2, union=pool(0, timing=timing, blocks=4))
    assert (first.preemptions, second.preemptions) == (0, 1)
    assert ms(first.e2e_s) == 151 + 2
    assert ms(second.e2e_s) == 153 + 1.01 + 50


def test_a_decode_worker_preempts_too_and_its_sequence_computes_its_prompt_there():
    served = serve([Arrival(0, 100, 151)] * 2, decode={"blocks": 4})
    assert served.preemptions.tolist() == [0, 1] and served.attempts.tolist() == [1, 1]
    assert served.e2e_s[1] > served.e2e_s[0] + 0.4


def test_images_go_through_an_encode_worker_or_else_cost_the_prefill_worker():
    timing = Timing(step_ms=100, image_token_ms=0.1)
    arrivals = [Arrival(0, 1000, 1, image_tokens=400), Arrival(1, 1000, 1)]
    with_images, without = serve(arrivals, {"timing": timing}, encode=pool(0, timing=Timing(image_token_ms=0.05)))
    assert with_images.workers == ("encode-0", "prefill-0", "decode-0") and len(without.workers) == 2
    assert ms(with_images.ttft_s - without.ttft_s) == 20 + 0.2
    with_images, without = serve(arrivals, {"timing": timing})
    assert ms(with_images.ttft_s - without.ttft_s) == 40


@pytest.mark.parametrize("encode", [None, pool(5)])
def test_images_take_no_more_kv_than_their_prompt(encode):
    assert serve([Arrival(0, 100, 1, image_tokens=5000)], {"blocks": 2}, encode=encode).failure[0] is None


def test_small_pools_with_images_do_not_wait_for_each_other_in_a_circle():
    arrivals = [Arrival(at / 100, 300, 20, image_tokens=250) for at in range(40)]
    small = {"blocks": 4, "workers": 2}
    assert set(serve(arrivals, small, small, encode=pool(5, blocks=3)).attempts) == {1}


@pytest.mark.parametrize(("prefills", "decodes", "moved_ms"), [(1, 2, [8, 10]), (2, 1, [8, 10]), (2, 2, [4, 6])])
def test_transfers_share_a_workers_link(prefills, decodes, moved_ms):
    quick = {"workers": decodes, "timing": Timing()}
    keeping_busy = [Arrival(0, 1, 1)] * prefills  # These make the two prompts end at one instant.
    arrivals = [*keeping_busy, Arrival(0.05, 4000, 1), Arrival(0.05, 6000, 1)]
    served = serve(arrivals, {"workers": prefills, "max_batch_tokens": 10_000}, quick)
    assert served.ttft_s[-2:] * 1000 - 150 == pytest.approx(moved_ms, abs=1e-3)


def test_unlike_workers_have_their_own_speeds_and_get_only_what_fits():
    pools = (pool(10, workers=3, blocks=2), pool(30, blocks=9))
    served = serve([Arrival(at, tokens, 1) for at, tokens in enumerate([500, 500, 100, 5000])], union=pools)
    assert served.workers[:2].tolist() == [("union-3",)] * 2 and served.ttft_s[:3] == pytest.approx([0.03, 0.03, 0.01])
    assert served.failure[3].message == "it needs 50 blocks, and its union worker has 9"


def test_a_refusal_does_not_wait_for_a_busy_worker():
    run = cluster([Arrival(0, 100, 1), Arrival(1, 100, 10**6)], union=pool(60_000)).run()
    assert run.served.ended_at[1] - run.started_at == pytest.approx(1)


def test_a_fixed_concurrency_ignores_the_times():
    served = serve([Arrival(1000 * at, 100, 5) for at in range(6)], union=pool(10), concurrency=2)
    assert served.arrival_s == pytest.approx([0, 0, 0.05, 0.05, 0.1, 0.1], abs=0.011)


@pytest.mark.parametrize("fault", [Pause, Hang])
def test_a_worker_that_stands_still_loses_that_time(fault):
    [served] = serve([Arrival(0, 100, 1000)], union=pool(10), faults=(fault(nodes=("union-0",), at_s=2, for_s=3),))
    assert ms(served.e2e_s) == 13_000


def test_union_workers_take_over_when_a_role_is_lost():
    faults = (Crash(nodes=("prefill-0",), at_s=1),)
    split = {"prefill": pool(100), "decode": pool(10), "union": pool(10)}
    scenario = Scenario(faults=faults, **split)
    run = Cluster(scenario, Trace.of([Arrival(0, 100, 1), Arrival(20, 100, 1)], 100)).run()
    assert run.served.workers.tolist() == [("prefill-0", "decode-0"), ("union-0",)]


@pytest.mark.slow
@pytest.mark.parametrize("load", [0.5, 0.75])
def test_one_queue_with_poisson_arrivals_and_a_fixed_service_time_matches_m_d_1(load):
    service_s, times = 0.01, np.random.default_rng(1).exponential(0.01 / load, 12_000).cumsum()
    served = serve([Arrival(time_s, 1, 1) for time_s in times], union=pool(1000 * service_s, max_sequences=1))
    waits, exact = served.e2e_s - service_s, [0.0]
    for gap in np.diff(times):  # This is Lindley's recursion.
        exact.append(max(0, exact[-1] + service_s - gap))
    assert waits == pytest.approx(exact, abs=2e-6)
    assert waits.mean() == pytest.approx(load * service_s / (2 * (1 - load)), rel=0.06)


@pytest.mark.parametrize("seed", range(12))
def test_skipping_ahead_equals_stepping_one_at_a_time(seed, monkeypatch):
    chance = random.Random(seed)
    arrivals = [
        Arrival(
            chance.uniform(0, 20), tokens := chance.randint(1, 500), chance.randint(1, 400), hashes[: tokens // 100]
        )
        for hashes in chance.choices([range(5), range(5, 10), ()], k=40)
    ]
    timing = Timing(step_ms=chance.uniform(3, 9), prefill_token_ms=0.031, sequence_ms=0.37, context_token_ms=0.0013)
    limits = {"workers": 2, "blocks": 10, "max_sequences": chance.choice([3, 99]), "timing": timing}
    options = {"union": pool(0, **limits)} if seed % 2 else {"decode": limits}
    options["policy"] = chance.choice(["least-load", "kv-affinity"])
    skipping = serve(arrivals, **options)
    monkeypatch.setattr(BatchScheduler, "repeats", lambda _: 1)
    stepping = serve(arrivals, **options)
    assert skipping.preemptions.tolist() == stepping.preemptions.tolist() and skipping.preemptions.any()
    assert skipping.ttft_s == pytest.approx(stepping.ttft_s, abs=1e-6)
    assert skipping.e2e_s == pytest.approx(stepping.e2e_s, abs=1e-6)
