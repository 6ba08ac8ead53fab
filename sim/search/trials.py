"""Simulates one candidate of a search. Most miss a target, so a run stops as soon as that is certain."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...events.errors import KvratchetError
from ..direct import NeedsProtocolError
from ..engines import StepWork
from ..engines.timing import Timing
from ..figures import statistic
from ..planning.direct_cluster import DirectCluster
from ..planning.scenario import Group, Scenario
from ..planning.summary import summarise
from ..planning.targets import Miss, Targets, latencies, misses
from ..traces.trace import Trace

Summary = dict[str, Any]
"""What `simulate` returns."""


class _MissedError(KvratchetError):
    """Ends a run that can no longer meet its targets. Its arguments are the latencies that are missed."""


class Outcome(NamedTuple):
    """The latencies whose targets a trial has missed, and its summary if it ran to the end."""

    missed: tuple[str, ...]
    summary: Summary | None = None


class Trial(NamedTuple):
    """A scenario to simulate, and what it must achieve."""

    scenario: Scenario
    targets: Targets
    stops_early: bool = True

    def run(self, trace: Trace, seed: int) -> Outcome:
        try:
            cluster = DirectCluster(self.scenario, trace, None, None, seed)
            if self.stops_early:
                cluster.clients.on_progress = lambda: self._stop_if_missed(cluster, trace)
            summary = summarise(cluster.run(), self.targets)
        except _MissedError as error:
            return Outcome(error.args)
        except NeedsProtocolError:  # The cluster is so overloaded that a deadline would fire.
            return Outcome(("e2e_ms",))
        return Outcome(_latencies_of(summary["misses"]), summary)

    def _stop_if_missed(self, cluster: DirectCluster, trace: Trace) -> None:
        """Raise `_MissedError` if a target would be missed even if all that is still to come took no time."""
        clients, served = cluster.clients, cluster.clients.served
        is_open = np.isnan(served.e2e_s) & (served.ended_at == 0)
        queued_s = np.where(np.isnan(served.began_s), cluster.now() - clients.started_at - served.arrival_s, 0)
        least_s = np.maximum(np.nan_to_num(queued_s), 0)
        ttft_s, e2e_s = (np.where(is_open, least_s, known) for known in (served.ttft_s, served.e2e_s))
        gaps = dict(clients.gaps)
        gaps[0] = gaps.get(0, 0) + max(0, int(trace.output_tokens.sum()) - sum(gaps.values()))
        if found := misses(self.targets, latencies(ttft_s, e2e_s, trace.output_tokens), gaps):
            raise _MissedError(*_latencies_of(found))


def _latencies_of(found: list[Miss]) -> tuple[str, ...]:
    """Return the latencies that were missed. A miss through failed requests says only that they never ended."""
    return tuple(miss["latency"] if miss["value"] else "e2e_ms" for miss in found)


def is_too_slow_when_idle(group: Group, trace: Trace, targets: Targets) -> bool:
    """Return whether such a worker would miss a target even if every request had it alone."""
    timing, least_ms = group.timing, dict[str, float]()
    if group.role != "prefill" and trace.output_tokens.max() > 1:
        step_ms = _step_ms(timing, StepWork(sequences=1))
        least_ms = {"tpot_ms": step_ms, "itl_ms": step_ms}
    if any(ms > limit for latency, ms in least_ms.items() for limit in targets.get(latency, {}).values()):
        return True
    # A cached prefix may make any prompt short.
    limits: Mapping[str, float] = {} if group.role == "decode" or trace.has_hashes else targets.get("ttft_ms", {})
    prompts = {name: int(statistic(name, trace.prompt_tokens) or 0) for name in limits if name != "mean"}
    return any(
        timing.request_ms + _step_ms(timing, StepWork(tokens, prompts=1)) > limits[name]
        for name, tokens in prompts.items()
    )


def _step_ms(timing: Timing, work: StepWork) -> float:
    return 1000 * timing.pace(work, 1).first_s
