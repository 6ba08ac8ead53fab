"""The sequences of a batch that are decoding. Each step adds a token to all of them, at the cost of one addition."""

import math
from heapq import heapify, heappop, heappush

from msgspec import Struct

from .platform import Job, Lease


class Sequence(Struct, eq=False):
    """One assignment's progress in an engine."""

    job: Job
    serial: int
    """Its place in the order of arrival."""
    tokens: int
    """The length of the prompt and the output so far. The step that computes the last token yields the next.

    While it is in a `DecodingSet`, this is brought up to date only when the set returns it.
    """
    last_token: int
    """The length at which the sequence leaves the batch."""
    hashes: tuple[int, ...]
    lease: Lease | None = None
    blocks: int = 0
    extra_tokens: int = 0
    """The room in its blocks that does not grow with its tokens."""
    computed: int = 0
    """How many tokens of the prompt have been computed or found in the cache."""
    is_decoding: bool = False
    has_output: bool = False
    has_run: bool = False
    is_dropped: bool = False
    waits_for_receiver: bool = False
    """Whether the receiver of its outgoing room has yet to name its blocks."""
    preempted_at: float | None = None
    """When it was preempted in the middle of its answer, if it has had no token since."""
    place: int = 0
    """A number that rises with each entry into a `DecodingSet`, or 0 while it is in none."""
    offset: int = 0
    """In a `DecodingSet`, its tokens less the set's steps."""


_Due = tuple[int, int, Sequence]
"""A step, and a sequence with its place. It is void once the sequence has another place."""


class DecodingSet:
    """Counts the steps of decoding sequences together, and knows at which step each ends or outgrows its blocks."""

    def __init__(self, block_tokens: int) -> None:
        self.count = 0
        """The number of sequences."""
        self.tokens = 0
        """The sum of their lengths."""
        self.steps = 0
        """The steps so far."""
        self.next_growth = math.inf
        """A step before which no sequence outgrows its blocks."""
        self._block_tokens = block_tokens
        self._last_place = 0
        self._ends: list[_Due] = []
        self._growths: list[_Due] = []

    def add(self, sequence: Sequence) -> None:
        sequence.place = self._last_place = self._last_place + 1
        sequence.offset = sequence.tokens - self.steps
        self.count += 1
        self.tokens += sequence.tokens
        heappush(self._ends, (sequence.last_token - sequence.offset, sequence.place, sequence))
        self.note_blocks(sequence)

    def remove(self, sequence: Sequence) -> None:
        sequence.tokens, sequence.place = sequence.offset + self.steps, 0
        self.count -= 1
        self.tokens -= sequence.tokens
        for heap in (self._ends, self._growths):
            if len(heap) > 2 * self.count + 32:  # Void entries that are far from due would otherwise pile up.
                heap[:] = [due for due in heap if due[1] == due[2].place]
                heapify(heap)

    def note_blocks(self, sequence: Sequence) -> None:
        """Note how many blocks a sequence has. Call this once a sequence from `take_outgrown` has got more."""
        room = sequence.blocks * self._block_tokens - sequence.extra_tokens
        heappush(self._growths, (room + 1 - sequence.offset, sequence.place, sequence))
        self.next_growth = self._growths[0][0]

    def skip(self, steps: int) -> None:
        """Add a token to every sequence for each step. No sequence may get its last."""
        self.steps += steps
        self.tokens += steps * self.count

    def step(self) -> list[Sequence]:
        """Add a token to every sequence. Remove those that have their last, and return them in order."""
        self.steps += 1
        self.tokens += self.count
        ends = self._ends
        ended: list[Sequence] = []
        while ends and ends[0][0] <= self.steps:
            _, place, sequence = heappop(ends)
            if place == sequence.place:
                self.remove(sequence)
                ended.append(sequence)
        return ended

    def take_outgrown(self) -> list[tuple[int, Sequence]]:
        """Return the sequences that have more tokens than their blocks hold, with their places and in that order."""
        growths, steps = self._growths, self.steps
        outgrown: list[tuple[int, Sequence]] = []
        while growths and growths[0][0] <= steps:
            _, place, sequence = heappop(growths)
            if place == sequence.place:
                sequence.tokens = sequence.offset + steps
                outgrown.append((place, sequence))
        self.next_growth = growths[0][0] if growths else math.inf
        outgrown.sort()
        return outgrown

    def steps_until_change(self, free_blocks: int) -> int:
        """Return how many steps can run before a sequence has ended, or one needs a block and none is free."""
        ends = self._ends
        while ends[0][1] != ends[0][2].place:
            heappop(ends)
        steps = ends[0][0] - self.steps
        if self.count * -(-steps // self._block_tokens) <= free_blocks:
            return steps
        # The sequences take blocks in turn, each once in every `block_tokens` steps.
        rounds, turn = divmod(free_blocks, self.count)
        growths = sorted([step for step, place, sequence in self._growths if place == sequence.place])
        return min(steps, growths[turn] + rounds * self._block_tokens - self.steps)
