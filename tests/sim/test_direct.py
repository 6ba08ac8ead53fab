"""The direct path against the full protocol. Both must give every request the same row."""

import math
import random
import time
from functools import cache

import pytest
from msgspec.structs import replace

from kvratchet.fsm.serving.load_tracker import LoadTracker
from kvratchet.runtime import Assignment, TieredCache
from kvratchet.sim import Pause
from kvratchet.sim.data_plane import SimDataPlane
from kvratchet.sim.direct import coordinator, network, tiers, workers
from kvratchet.sim.engines import ModelledEngine, Timing
from kvratchet.sim.planning import simulate
from kvratchet.sim.planning.paths import replay
from kvratchet.sim.planning.scenario import Cache, Model, Network, Routing, Scenario, WorkerPool
from kvratchet.sim.planning.summary import request_rows
from kvratchet.sim.traces.trace import Arrival, Trace

SEEDS = range(150)
WITH_A_GATEWAYS_RULES = range(120, 150)
BLOCK = 16


def by_contention(candidates, demand):
    """A policy that reads every figure that a policy can."""
    return min(
        candidates, key=lambda c: (demand.contending(c), c.kv - demand.cached(c, tier="host"), c.requests, c.name)
    )


@cache
def case(seed):
    """Return the arguments of `replay`. Half the cases have round numbers, so that much happens at the same instant."""
    chance = random.Random(seed)
    is_round = chance.random() < 0.5

    def number(*choices):
        return chance.choice(choices) * (1 if is_round else chance.uniform(0.5, 1.5))

    def pool():
        timing = Timing(
            step_ms=number(0, 1, 5, 20),
            prefill_token_ms=number(0, 0, 0.1),
            sequence_ms=number(0, 0, 1),
            context_token_ms=number(0, 0, 0.01),
            attention_pair_ms=number(0, 0, 0.001),
            image_token_ms=number(0, 0.1),
        )
        return WorkerPool(
            workers=chance.randint(1, 3),
            blocks=chance.choice([12, 16, 16, 30, 500]),
            max_batch_tokens=chance.choice([20, 64, 8192]),
            max_sequences=chance.choice([1, 3, 256, 256]),
            gigabytes_per_second=chance.choice([None, None, 0.002]),
            timing=timing,
        )

    split = ("prefill", "decode")
    roles = chance.choice([split, split, ("encode", *split), ("union",), ("union", *split)])
    sizes = chance.choice([{"host_blocks": 40}, {"disk_blocks": 60}, {"host_blocks": 10, "disk_blocks": 80}])
    speeds = {"host_gigabytes_per_second": number(0.004, 1), "disk_gigabytes_per_second": number(0.002, 0.016)}
    scenario = Scenario(
        model=Model(block_tokens=BLOCK, kv_bytes_per_token=1000, embedding_bytes_per_token=500),
        network=Network(
            gigabytes_per_second=number(0.001, 0.016, 50),
            latency_us=number(0, 20, 1000, 5000, 100_000),
            fences=chance.choice([True, False, "peer"]),
        ),
        routing=Routing(policy=chance.choice(["round-robin", "least-load", "kv-affinity"])),
        cache=Cache(**sizes, **speeds) if chance.random() < 0.35 else None,
        **{role: tuple(pool() for _ in range(chance.choice([1, 1, 2]))) for role in roles},
    )
    arrivals, time_s, gap_s = [], 0, chance.choice([0.001, 0.02, 0.1])
    for _ in range(chance.randint(10, 50)):
        time_s += gap_s * number(0, 1, 2)
        prompt, family = chance.choice([0, 1, 48, 100, 160, chance.randint(1, 200)]), chance.randrange(7)
        hashes = [0 if at < 1 else 100 * family + at for at in range(prompt // BLOCK)] if family else ()
        images = chance.choice([0, 0, 0, 40]) if prompt > 40 else 0
        arrivals.append(Arrival(time_s, prompt, chance.choice([0, 1, 2, 30, 90]), hashes, images))
    policy = by_contention if chance.random() < 0.15 else None
    concurrency = chance.choice([None, None, 1, 4, 12])
    if chance.random() < 0.3:
        turns = [(chance.randrange(6), number(0, 0.02, 0.1, math.nan)) for _ in arrivals]
        arrivals = [replace(a, turn=id, after=id, think_s=s) for a, (id, s) in zip(arrivals, turns, strict=True)]
    if seed in WITH_A_GATEWAYS_RULES:
        rules = {"local_prefill_tokens": chance.choice([None, 0, 50, 120]), "max_wait_s": chance.choice([None, 1000])}
        scenario = replace(scenario, routing=replace(scenario.routing, resume=chance.random() < 0.5, **rules))
    return scenario, Trace.of(arrivals, BLOCK), policy, concurrency, seed


def rows(run):
    """Return the rows that `--requests` writes, with the times that those round and the gaps between tokens."""
    times = [run.served[name].tobytes() for name in ("began_s", "ttft_s", "e2e_s", "ended_at")]
    return list(request_rows(run)), times, run.gaps


@cache
def direct_run(seed):
    return replay(*case(seed))


@cache
def full_run(seed):
    return replay(*case(seed), full=True)


@pytest.mark.parametrize("seed", [*SEEDS[:50], *(pytest.param(seed, marks=pytest.mark.slow) for seed in SEEDS[50:])])
def test_both_paths_give_the_same_rows(seed):
    direct, full = direct_run(seed), full_run(seed)
    assert rows(direct) == rows(full)
    assert not direct.violations and not full.violations
    has_worker_failed = any(row.failure and row.attempts for row in full.served)
    has_queued = case(seed)[0].routing.max_wait_s and "the coordinator's queue" in (direct.why_full or "")
    assert (direct.path, full.path) == ("full" if has_worker_failed or has_queued else "direct", "full")


def test_the_cases_reach_every_feature_on_the_direct_path():
    served = [run.served for run in map(direct_run, SEEDS) if run.path == "direct"]
    assert len(served) > 0.9 * len(SEEDS)
    for column in ("preemptions", "device", "host", "disk", "failure"):
        assert sum(any(each[column]) for each in served) >= 5, column
    assert sum(any(route and route[0].startswith("decode") for route in each.workers) for each in served) >= 5
    assert {len(route) for each in served for route in each.workers if route} == {1, 2, 3}


def a_room_skips_a_message(patch):
    patch.setattr(network.Network, "_left_link", network.Network.send)


def cache_reports_are_lost(patch):
    patch.setattr(coordinator.DirectCoordinator, "hear_cache", lambda *_: None)


def a_closed_lease_starts_no_offload(patch):
    patch.delattr(tiers._TieredLease, "close")


def changes_come_in_reverse(patch):
    changes = workers.DirectWorker.changes
    patch.setattr(workers.DirectWorker, "changes", lambda *arguments: list(changes(*arguments))[::-1])


def a_write_is_reported_at_once(patch):
    patch.setattr(SimDataPlane, "after_latency", lambda plane, _, action, argument: action(argument))


def the_first_token_is_not_reported(patch):
    patch.setattr(Assignment, "first_token", lambda _: None)


def nothing_is_offloaded(patch):
    patch.setattr(TieredCache, "_offload", lambda _: None)


DIRECT_BUGS = [
    a_room_skips_a_message,
    cache_reports_are_lost,
    a_closed_lease_starts_no_offload,
    changes_come_in_reverse,
]
FULL_BUGS = [a_write_is_reported_at_once, the_first_token_is_not_reported, nothing_is_offloaded]


@pytest.mark.parametrize("bug", DIRECT_BUGS + FULL_BUGS)
def test_a_bug_in_either_path_makes_the_rows_differ(bug, monkeypatch):
    def differs(seed):
        expected = rows(direct_run(seed) if bug in FULL_BUGS else full_run(seed))
        with monkeypatch.context() as patch:
            bug(patch)
            return rows(replay(*case(seed), full=bug in FULL_BUGS)) != expected

    assert any(map(differs, SEEDS))


def small(prefill_ms=10, decode_ms=10, **tables):
    return Scenario(
        model=Model(block_tokens=100, kv_bytes_per_token=1_000_000),
        prefill=WorkerPool(workers=1, blocks=10, timing=Timing(step_ms=prefill_ms)),
        decode=WorkerPool(workers=1, blocks=10, timing=Timing(step_ms=decode_ms)),
        **tables,
    )


TRACE = Trace.of([Arrival(0, 500, 100, range(5)), Arrival(1, 500, 100, range(5))], 100)


def raising(candidates, demand):
    raise KeyError("no such tenant")


@pytest.mark.parametrize(
    ("scenario", "policy", "why", "failure"),
    [
        (small(faults=(Pause(nodes=("decode-0",), at_s=0, for_s=1),)), None, "has faults", None),
        (small(network=Network(drop=0.01)), None, "has faults", None),
        (small(network=Network(latency_us=300_000)), None, "latency", None),
        (small(prefill_ms=3_700_000), None, "deadline of 3,600 s", "deadline"),
        (small(decode_ms=40_000), None, "deadline of 3,600 s", "deadline"),
        (small(network=Network(gigabytes_per_second=0.002)), None, "stalled", "deadline"),
        (small(cache=Cache(disk_blocks=20, disk_gigabytes_per_second=0.001)), None, "over 30 s", None),
        (small(), raising, "no such tenant", "exception"),
    ],
)
def test_what_only_the_protocol_can_simulate_takes_the_full_path(scenario, policy, why, failure):
    summary = simulate(TRACE, scenario, policy=policy)
    assert summary["path"] == "full" and why in summary["why_full"]
    assert summary | {"why_full": "it was asked for"} == simulate(TRACE, scenario, policy=policy, full=True)
    assert failure is None or failure in summary["failures"] or summary["retries"]


@pytest.mark.parametrize(
    "scenario",
    [small(prefill_ms=1_700_000), small(decode_ms=17_000), small(network=Network(gigabytes_per_second=0.005))],
)
def test_a_run_that_only_comes_near_a_deadline_stays_direct(scenario):
    direct, full = replay(scenario, TRACE), replay(scenario, TRACE, full=True)
    assert direct.path == "direct" and rows(direct) == rows(full) and not any(direct.served.failure)


def test_a_policy_reads_virtual_time_on_both_paths():
    def times(full):
        def policy(candidates, demand):
            seen.append(time.monotonic())
            return candidates[0]

        seen = []
        return replay(small(), TRACE, policy, full=full).path, seen

    assert [times(False), times(True)] == [(path, [0.001, 0.001, 1.001, 1.001]) for path in ("direct", "full")]


def test_the_summaries_differ_only_in_what_describes_the_records():
    direct, full = simulate(TRACE, small()), simulate(TRACE, small(), full=True)
    assert {key for key in full if direct[key] != full[key]} == {"path", "why_full", "digest", "outcomes"}
    assert direct["outcomes"] == {"request": full["outcomes"]["request"]}
    assert direct["digest"] == simulate(TRACE, small())["digest"] != simulate(TRACE, small(decode_ms=11))["digest"]


def test_the_direct_path_finds_leaked_blocks(monkeypatch):
    release = ModelledEngine._release
    monkeypatch.setattr(ModelledEngine, "_release", lambda engine, s: s.job.request == "1" or release(engine, s))
    run = replay(small(), TRACE)
    assert run.path == "direct"
    assert [(v.kind, v.node) for v in run.violations] == [("leak", "prefill-0"), ("leak", "decode-0")]


def test_the_direct_path_finds_load_that_is_never_released(monkeypatch):
    monkeypatch.setattr(LoadTracker, "_release", lambda *_: None)
    run = replay(small(), TRACE)
    assert run.path == "direct" and [v.kind for v in run.violations] == ["load_drift"] * 2
