"""Searches the aggregated and the disaggregated deployments of a model, and confirms the cheapest by a full run."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from itertools import product, repeat
from operator import le
from typing import Any

from tqdm import tqdm

from ..estimates.constants import Kind
from ..planning.deployment import check_can_simulate
from ..planning.descriptions import settings_of, table_columns
from ..planning.simulating import simulate
from ..planning.summary import short_trace_warnings
from ..planning.targets import ALL_LATENCIES, Targets, check_targets
from ..traces.trace import Trace
from .candidates import Candidate, Choices, Shape, Space
from .flags import engine_flags
from .headroom import headroom
from .pruning import Outcomes, Steps, together
from .trials import Summary, Trial, is_too_slow_when_idle

_KEPT_KEYS = ("completed", "failed", *ALL_LATENCIES, "goodput_per_s", "output_tokens_per_gpu_s", "misses", "path")
_KINDS: tuple[Kind, ...] = ("aggregated", "disaggregated")


def plan(trace: Trace, choices: Choices, targets: Targets, executor: Executor, seed: int = 0) -> dict[str, Any]:
    """Return what `kvratchet plan --json` prints. Among deployments of equal cost, the fastest is the best.

    Raises:
        InputError: The model has no estimate, or the trace cannot be simulated.
        ValueError: There is no target, or the model fits on no worker.
    """
    check_targets(targets)
    if not any(targets.values()):
        raise ValueError("a plan needs a target, such as --ttft-ms p99=500 --tpot-ms p99=30")
    space = Space(choices, trace)
    check_can_simulate(space.scenario(Candidate((next(iter(space.groups)),), (1,))), trace)
    with tqdm(total=0, unit="run", leave=False, disable=None) as progress:
        search = _Search(space, trace, targets, executor, seed, progress)
        search.find_cheapest()
        progress.set_description("confirming")
        best, room = search.confirm_best() or (None, None)
        closest = None if best else search.closest()
    frontier = [candidate for kind in _KINDS for candidate in search.frontier(kind)]
    chosen, summaries = best or closest, search.summaries
    warnings = [*(summaries[chosen]["warnings"] if chosen else ()), *_warnings(space, trace)]
    model = space.estimator.checkpoint.architecture
    size = f"Architecture: {model.model_type or 'transformer'}, with {model.parameters / 1e9:.1f} billion parameters."
    if best:
        warnings += short_trace_warnings(trace, targets, summaries[best]["e2e_ms"]["mean"] or 0)
    return {
        "targets": {latency: dict(limits) for latency, limits in targets.items()},
        "settings": [size, *(settings_of(space.scenario(chosen)) if chosen else ())],
        "has_prices": all(choices.gpus.values()),
        "best": best and search.entry(best),
        "headroom": room,
        "closest": closest and search.entry(closest),
        "frontier": [search.entry(candidate) for candidate in sorted(frontier, key=search.rank)],
        "runs": search.runs,
        "violations": sum(summary["violations"] for summary in summaries.values()),
        "warnings": warnings,
    }


def _warnings(space: Space, trace: Trace) -> Iterator[str]:
    """Yield warnings about missing prices, and about where the plan departs from the model's config."""
    choices, model = space.choices, space.estimator.checkpoint.architecture
    if len(choices.gpus) > 1 and not all(choices.gpus.values()):
        yield f"every kind of GPU counts as costing the same: give prices, as in --gpu {min(choices.gpus)}=3.5"
    if choices.weights not in (None, space.own_weights):
        yield f"the plan is for a checkpoint with {choices.weights} weights, which this config does not describe"
    if (most := model.context_tokens) and (count := int((trace.prompt_tokens + trace.output_tokens > most).sum())):
        yield (
            f"the model's context of {most:,} tokens is too short for {count:,} of the requests:"
            " the plan counts them as served in full, but a real engine would refuse them or cut them short"
        )


class _Search:
    """The state of one search: what has been simulated, and with which results."""

    def __init__(
        self, space: Space, trace: Trace, targets: Targets, executor: Executor, seed: int, progress: "tqdm[Any]"
    ) -> None:
        self._space, self._trace, self._targets = space, trace, targets
        self._executor, self._seed, self._progress = executor, seed, progress
        self._has_sessions = bool(trace.later_turns())
        self._outcomes = Outcomes(space, has_sessions=self._has_sessions)
        self._columns = table_columns(targets)
        self._shapes = [
            shape for shape, group in space.groups.items() if not is_too_slow_when_idle(group, trace, targets)
        ]
        self.summaries: dict[Candidate, Summary] = {}
        """The results of the whole deployments that ran to their end."""
        self.runs = 0

    def find_cheapest(self) -> None:
        """Find the cheapest deployment of each kind, and try a few dearer ones to show what more money buys."""
        self._follow("aggregated", self._outcomes.cheapest([(shape,) for shape in self._of("union")], math.inf))
        self._follow("disaggregated", self._cheapest_disaggregated())
        self._progress.set_description("larger ones")
        if cheapest := [found[0] for kind in _KINDS if (found := self.frontier(kind))]:
            self._try([larger for candidate in cheapest for larger in self._larger(candidate)])
        else:
            self._try(list(self._using_all_gpus()), stops_early=False)

    def confirm_best(self) -> tuple[Candidate, dict[str, float | None]] | None:
        """Return the cheapest deployment that also meets the targets when the whole protocol runs, and its headroom."""
        for candidate in sorted(self._meeting(), key=self.rank):
            scenario, mean_ms = self._space.scenario(candidate), self.summaries[candidate]["e2e_ms"]["mean"] or 0
            # The executor is idle during the slow run below, so the headroom adds little time.
            room = self._executor.submit(headroom, Trial(scenario, self._targets), self._trace, self._seed, mean_ms)
            summary = simulate(self._trace, scenario, targets=self._targets, seed=self._seed, full=True)
            self.summaries[candidate] = summary
            if not summary["misses"]:
                return candidate, room.result()
        return None

    def closest(self) -> Candidate | None:
        """Return the deployment that misses the targets by least, of those that were simulated to the end."""
        return min(self.summaries, key=self._share_of_limit, default=None)

    def frontier(self, kind: Kind) -> list[Candidate]:
        """Return the deployments of one kind that meet the targets, the best first.

        One is left out only if another is at least as cheap, and at least as fast in every latency that is shown.
        """
        found: list[Candidate] = []
        for candidate in sorted((each for each in self._meeting() if each.kind == kind), key=self.rank):
            if not any(all(map(le, self._latencies(other), self._latencies(candidate))) for other in found):
                found.append(candidate)
        return found

    def rank(self, candidate: Candidate) -> tuple[float, ...]:
        return self._space.cost(candidate), self._share_of_limit(candidate), *self._latencies(candidate)

    def entry(self, candidate: Candidate) -> dict[str, Any]:
        """Return a deployment as the result lists it."""
        summary, choices = self.summaries[candidate], self._space.choices
        return {
            "kind": candidate.kind,
            "gpus": candidate.gpus,
            "cost": self._space.cost(candidate),
            "cost_per_million_tokens": summary["cost_per_million_tokens"],
            "pools": [
                {**shape._asdict(), "workers": count, "flags": engine_flags(shape, choices.engine, choices.kv)}
                for shape, count in zip(*candidate, strict=True)
            ],
            **{name: summary[name] for name in _KEPT_KEYS},
            "scenario": self._space.toml(candidate),
        }

    def _cheapest_disaggregated(self) -> Steps:
        """Learn how many prefill workers of each shape are needed at least, and then add decode workers."""
        # Far above the cost of an aggregated answer, a disaggregated one is of no use even for comparison.
        found, dearest = self.frontier("aggregated"), max(self._space.choices.prices.values())
        limit = 2 * self._space.cost(found[0]) + dearest if found else math.inf
        # With sessions, prefill's load depends on how fast decode answers.
        if not self._has_sessions and self._targets.keys() & {"ttft_ms", "e2e_ms"}:
            yield from together(self._outcomes.cheapest([(shape,)], limit) for shape in self._of("prefill"))
        pairs = product(self._of("prefill"), self._of("decode"))
        yield from self._outcomes.cheapest([pair for pair in pairs if pair[0].gpu == pair[1].gpu], limit)

    def _using_all_gpus(self) -> Iterator[Candidate]:
        """Yield each union shape with all the GPUs, and each other shape with half for prefill and half for decode."""
        for shape in self._space.groups:
            count = self._space.choices.max_gpus // shape.gpus
            if shape.role == "union":
                yield Candidate((shape,), (count,))
            elif shape.role == "prefill" and count > 1:
                yield Candidate((shape, shape._replace(role="decode")), (count // 2, count - count // 2))

    def _larger(self, candidate: Candidate) -> list[Candidate]:
        """Return the untried deployments with one more worker, twice the workers, or workers of twice the size."""
        shapes, counts = candidate
        larger = [
            *(Candidate(shapes, (*counts[:at], count + 1, *counts[at + 1 :])) for at, count in enumerate(counts)),
            Candidate(shapes, tuple(2 * count for count in counts)),
            Candidate(tuple(shape.doubled() for shape in shapes), counts),
        ]
        fitting = (each for each in dict.fromkeys(larger) if each.gpus <= self._space.choices.max_gpus)
        return [each for each in fitting if each not in self.summaries and set(each.shapes) <= set(self._shapes)]

    def _of(self, role: str) -> list[Shape]:
        return [shape for shape in self._shapes if shape.role == role]

    def _meeting(self) -> Iterable[Candidate]:
        return (candidate for candidate, summary in self.summaries.items() if not summary["misses"])

    def _latencies(self, candidate: Candidate) -> list[float]:
        return [self.summaries[candidate][latency][name] or 0 for latency, name in self._columns]

    def _share_of_limit(self, candidate: Candidate) -> float:
        """Return the largest ratio of a latency to its limit."""
        summary = self.summaries[candidate]
        missed = [(miss["value"] or math.inf) / miss["limit"] for miss in summary["misses"]]
        limits = ((latency, *each) for latency, limits in self._targets.items() for each in limits.items())
        return max(missed or [(summary[latency][name] or 0) / limit for latency, name, limit in limits])

    def _follow(self, stage: str, steps: Steps) -> None:
        self._progress.set_description(stage)
        for candidates in steps:
            self._try(candidates)

    def _try(self, candidates: list[Candidate], *, stops_early: bool = True) -> None:
        trials = [Trial(self._space.scenario(each), self._targets, stops_early) for each in candidates]
        self._progress.total = self.runs = self.runs + len(trials)
        outcomes = self._executor.map(Trial.run, trials, repeat(self._trace), repeat(self._seed))
        for candidate, (missed, summary) in zip(candidates, outcomes, strict=True):
            self._outcomes.record(candidate, missed)
            if summary is not None and not candidate.is_prefill_alone:
                self.summaries[candidate] = summary
            self._progress.update()
