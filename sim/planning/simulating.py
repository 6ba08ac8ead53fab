"""Simulates a trace on one cluster."""

from typing import Any

from msgspec.structs import replace

from ...fsm.serving.policies import POLICIES, Policy
from ..traces.trace import Trace
from .paths import replay
from .scenario import Scenario
from .summary import summarise
from .targets import Targets, check_targets


def simulate(
    trace: Trace,
    scenario: Scenario,
    *,
    targets: Targets | None = None,
    policy: str | Policy | None = None,
    rate: float = 1,
    concurrency: int | None = None,
    seed: int = 0,
    full: bool = False,
) -> dict[str, Any]:
    """Replay a trace on a scenario's cluster, in virtual time. The same arguments always give the same result.

    Args:
        trace: The requests, from `read_trace`.
        scenario: The cluster and its faults, from `read_scenario`.
        targets: Limits in milliseconds, by latency and statistic, as in `{"ttft_ms": {"p99": 500}}`. The latencies are
            `ttft_ms`, `tpot_ms`, `e2e_ms` and `itl_ms`, and a statistic is `mean` or any percentile. A failed request
            counts as infinitely slow.
        policy: Replaces the scenario's routing policy. Either a built-in policy's name or a function.
        rate: Multiplies the trace's rate of arrivals. From 1e-9 to 1e9.
        concurrency: Keeps this many requests in progress, in the trace's order, and ignores the trace's times. It
            cannot be combined with `rate`.
        seed: Decides ties and random faults.
        full: Run the whole protocol even without faults. The requests get the same results, several times more slowly.

    Returns:
        What `kvratchet sim --json` prints. `ttft_ms`, `tpot_ms` and `e2e_ms` each have the `mean`, `p50`, `p90` and
        `p99` of the completed requests, and `itl_ms` has those of the gaps between single tokens.
        `cost_per_million_tokens` counts output tokens, as does `output_tokens_per_gpu_s`. `misses` lists the targets
        that were missed. `goodput_per_s` is the rate of requests that completed with no latency over its limit; if a
        latency has several limits, the highest counts. `violations` counts broken invariants.
        `path` is `"direct"` if the engines were called directly, or `"full"` if the whole protocol ran, and then
        `why_full` gives the reason. The other keys are `requests`, `completed`, `failed`, `retries`, `preemptions`,
        `duration_s`, `cached_tokens`, `cached_tokens_by_tier`, `prefix_hit_ratio`, `failures`, `served_by`, `pools`,
        `outcomes`, `digest` and `warnings`.

    Raises:
        InputError: The trace's block size does not fit its hashes, or the trace has a gap of over seven days.
        ValueError: An option is invalid, or the simulation would not fit in memory.
        TypeError: `trace` or `scenario` has the wrong type, or a target names no statistic.
    """
    check_types(trace, scenario)
    check_targets(targets or {})
    (scenario, custom_policy), trace = with_policy(scenario, policy), at_rate(trace, rate, concurrency)
    return summarise(replay(scenario, trace, custom_policy, concurrency, seed, full=full), targets)


def with_policy(scenario: Scenario, policy: str | Policy | None) -> tuple[Scenario, Policy | None]:
    """Apply a choice of routing policy, and return the scenario and the custom policy, if any.

    A built-in policy's name is written into the scenario, so that the scenario's weights still apply.
    """
    if not isinstance(policy, str):
        return scenario, policy
    if policy not in POLICIES:
        raise ValueError(f"no policy {policy!r}: there are {', '.join(POLICIES)}")
    return replace(scenario, routing=replace(scenario.routing, policy=policy)), None


def at_rate(trace: Trace, rate: float, concurrency: int | None) -> Trace:
    """Return the trace at `rate` times its own rate. Raises `ValueError` if a concurrency is given too."""
    if concurrency is not None and rate != 1:
        raise ValueError("a fixed concurrency ignores the trace's times, so it takes no rate")
    return trace.faster(rate)


def check_types(trace: object, scenario: object) -> None:
    if not (isinstance(trace, Trace) and isinstance(scenario, Scenario)):
        raise TypeError("pass what read_trace() and read_scenario() return, in that order")
