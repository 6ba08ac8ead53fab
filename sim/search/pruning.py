"""Finds the cheapest candidates that meet the targets, while simulating few of them. Each miss rules out others."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator

from .candidates import Candidate, Shape, Space

Steps = Generator[list[Candidate], None, None]
"""A search in progress. It yields candidates, whose outcomes must be recorded before it goes on."""
Shapes = tuple[Shape, ...]

_AT_ONCE = 4
"""How many candidates a search tries together. It is fixed, so that the result does not depend on the cores."""


class Outcomes:
    """Which candidates are known to meet the targets, and which to miss them."""

    def __init__(self, space: Space, *, has_sessions: bool) -> None:
        self._space, self._has_sessions = space, has_sessions
        self._met: set[Candidate] = set()
        self._misses: defaultdict[Shapes, list[tuple[Candidate, str]]] = defaultdict(list)

    def record(self, candidate: Candidate, missed_latencies: Iterable[str]) -> None:
        if misses := [(candidate, latency) for latency in missed_latencies]:
            self._misses[candidate.shapes] += misses
        else:
            self._met.add(candidate)

    def cheapest(self, kinds: list[Shapes], most_cost: float) -> Steps:
        """Try deployments of these shapes until it is known which of those that meet the targets cost least."""
        costs = [cost for cost in self._space.costs(kinds) if cost <= most_cost]
        low, high = 0, len(costs)  # Nothing below `costs[low]` meets the targets, and something at `costs[high]` does.
        while low < high:
            # The budget doubles until something within it meets the targets, and is then bisected.
            at = min(2 * low, high - 1) if high == len(costs) else (low + high) // 2
            while not self._met_within(kinds, costs[at]) and (untried := self._first_untried(kinds, costs[at])):
                yield untried[:_AT_ONCE]
            if met := self._met_within(kinds, costs[at]):
                high = costs.index(min(met))
            else:
                low = at + 1
        if high < len(costs):
            yield [candidate for shapes in kinds for candidate in self._untried(shapes, costs[high])]

    def _met_within(self, kinds: list[Shapes], budget: float) -> list[float]:
        """Return the costs of the deployments within the budget that have met the targets."""
        return [cost for each in self._met if each.shapes in kinds and (cost := self._space.cost(each)) <= budget]

    def _first_untried(self, kinds: list[Shapes], budget: float) -> list[Candidate]:
        """Return the next deployment to try of each kind, the dearest first."""
        firsts = (next(self._untried(shapes, budget), None) for shapes in kinds)
        return sorted(filter(None, firsts), key=self._space.cost, reverse=True)

    def _untried(self, shapes: Shapes, budget: float) -> Iterator[Candidate]:
        """Yield the largest deployments within the budget that have not been tried, and may meet the targets."""
        for candidate in self._space.largest(shapes, budget):
            misses = self._misses[shapes]
            if len(shapes) > 1:
                misses = misses + self._misses[shapes[:1]]
            if candidate not in self._met and not any(self._rules_out(*miss, candidate) for miss in misses):
                yield candidate

    def _rules_out(self, missed: Candidate, latency: str, other: Candidate) -> bool:
        """Return whether `other` must miss too, given that `missed` has missed a target for this latency."""
        if len(missed.counts) == 1:
            return other.counts[0] <= missed.counts[0]
        (prefill, decode), (other_prefill, other_decode) = missed.counts, other.counts
        if latency in ("tpot_ms", "itl_ms"):  # More prefill workers only hand over a burst sooner.
            return other_prefill >= prefill and other_decode <= decode
        if latency == "ttft_ms" and self._has_sessions:  # Slower answers also put off the next prompts.
            return other_prefill <= prefill and other_decode == decode
        return other_prefill <= prefill and other_decode <= decode


def together(searches: Iterable[Steps]) -> Steps:
    """Advance several searches side by side, so that their candidates can be simulated at once."""
    active = list(searches)
    while steps := [(search, batch) for search in active if (batch := next(search, None)) is not None]:
        active = [search for search, _ in steps]
        yield [candidate for _, batch in steps for candidate in batch]
