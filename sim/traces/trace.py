"""A trace in memory. It is stored as columns, because a trace may have tens of millions of rows."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ...events.errors import KvratchetError

MAX_TOKENS = 100_000_000
MAX_REQUESTS = 100_000_000
MAX_HASHES = 1_000_000_000
MAX_THINK_S = 7 * 86_400

_COLUMNS = {
    "line": "Q",
    "time_s": "d",
    "prompt_tokens": "I",
    "output_tokens": "I",
    "image_tokens": "I",
    "hash_count": "I",
    "ttft_s": "f",
    "e2e_s": "f",
}
"""The `array` type code of each column that is filled row by row."""


class TooLongError(KvratchetError, ValueError):
    """A trace has too many requests or hashes. The arguments are the line that exceeded the limit, and the message."""


class Arrival(Struct, frozen=True, gc=False):
    """One request of a trace: when it arrives, and how many tokens it has."""

    time_s: float
    """When the request arrives, in seconds."""
    prompt_tokens: int
    """The length of the prompt."""
    output_tokens: int
    """The length of the answer."""
    block_hashes: Sequence[int] = ()
    """One hash for each block of the prompt. Empty if the trace has no prefix data."""
    image_tokens: int = 0
    """The tokens of all the request's images together."""
    ttft_s: float = math.nan
    """The measured seconds from arrival to the first token. NaN unless the trace is a measured run."""
    e2e_s: float = math.nan
    """The measured seconds from arrival to the last token. NaN unless the trace is a measured run."""
    turn: int = 0
    """The id by which later turns of a session name this one, or 0. All turns of a session may have the same id."""
    after: int = 0
    """The id of the turn that must end before this one is sent, or 0. It means the latest turn with that id."""
    think_s: float = math.nan
    """The seconds from the end of that turn. With NaN, this one keeps its own time unless that turn ends later."""


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """Requests in order of arrival, with one array for each field of `Arrival`.

    The first request arrives at time 0. Requests with equal times keep the order in which they were given.
    """

    line: NDArray[np.uint64]
    """The line of the file that each request came from, for error messages."""
    time_s: NDArray[np.float64]
    prompt_tokens: NDArray[np.uint32]
    output_tokens: NDArray[np.uint32]
    image_tokens: NDArray[np.uint32]
    hash_count: NDArray[np.uint32]
    """How many block hashes each request has."""
    ttft_s: NDArray[np.float32]
    e2e_s: NDArray[np.float32]
    after_line: NDArray[np.uint64]
    """The line of the turn that each request waits for, or 0."""
    think_s: NDArray[np.float64]
    first_hash: NDArray[np.int64]
    """The index in `hashes` of each request's first hash."""
    hashes: NDArray[np.int64]
    """The block hashes of all requests. They are chained: each identifies the prompt up to the end of its block."""
    block_tokens: int
    """How many tokens each hash covers."""
    source: str = "generated traffic"
    """The file's name, as messages show it."""
    format: str = "generated"
    warnings: list[str] = field(default_factory=list[str])
    dropped_requests: int | None = 0
    """How many earlier requests a log's retention has dropped. None if the number is unknown."""

    @staticmethod
    def of(arrivals: Iterable[Arrival], block_tokens: int) -> "Trace":
        """Build a trace from arrivals in any order, numbering their lines from 1."""
        return Trace.of_lines(enumerate(arrivals, 1), block_tokens)

    @staticmethod
    def of_lines(arrivals: Iterable[tuple[int, Arrival]], block_tokens: int) -> "Trace":
        """Build a trace from pairs of a line number and an arrival, in any order.

        Raises:
            TooLongError: There are too many requests or hashes.
        """
        columns: dict[str, array[Any]] = {name: array(code) for name, code in _COLUMNS.items()}
        hashes, turns = array("q"), list[tuple[float, int, int, int, int, float]]()
        line, time_s, prompt, output, image, hash_count, ttft_s, e2e_s = (c.append for c in columns.values())
        for count, (number, arrival) in enumerate(arrivals, 1):
            if count > MAX_REQUESTS or len(hashes) + len(arrival.block_hashes) > MAX_HASHES:
                limits = f"{MAX_REQUESTS:,} requests and {MAX_HASHES:,} block ids"
                raise TooLongError(number, f"a trace has at most {limits}: cut the file before this line")
            line(number)
            time_s(arrival.time_s)
            prompt(arrival.prompt_tokens)
            output(arrival.output_tokens)
            image(arrival.image_tokens)
            hash_count(len(arrival.block_hashes))
            ttft_s(arrival.ttft_s)
            e2e_s(arrival.e2e_s)
            if arrival.turn or arrival.after:
                turns.append((arrival.time_s, count - 1, number, arrival.turn, arrival.after, arrival.think_s))
            # Some formats hash each block alone, so chain the ids. Chaining them twice does no harm.
            chain = 0
            hashes.fromlist([chain := hash((chain, block)) for block in arrival.block_hashes])
        arrays: dict[str, Any] = {name: np.asarray(column) for name, column in columns.items()}
        arrays |= _link_turns(turns, len(arrays["line"]))
        first_hash = np.cumsum(arrays["hash_count"], dtype=np.int64) - arrays["hash_count"]
        trace = Trace(**arrays, first_hash=first_hash, hashes=np.asarray(hashes), block_tokens=block_tokens)
        is_sorted = (np.diff(trace.time_s) >= 0).all()
        return trace.part(slice(None) if is_sorted else np.argsort(trace.time_s, kind="stable"))

    def __len__(self) -> int:
        return len(self.time_s)

    def __repr__(self) -> str:
        return f"<Trace of {len(self):,} requests from {self.source}>"

    @property
    def duration_s(self) -> float:
        return float(self.time_s[-1])

    @property
    def has_hashes(self) -> bool:
        return bool(self.hash_count.any())

    def later_turns(self) -> dict[int, list[int]]:
        """Return, by row, the rows that wait for it. A turn whose earlier turn was cut off waits for none."""
        waiting, later = np.flatnonzero(self.after_line), dict[int, list[int]]()
        awaited = np.flatnonzero(np.isin(self.line, self.after_line[waiting])) if len(waiting) else waiting
        row_of = dict[int, int](zip(self.line[awaited].tolist(), awaited.tolist(), strict=True))
        for row in waiting.tolist():
            if (earlier := row_of.get(self.after_line.item(row))) is not None:
                later.setdefault(earlier, []).append(row)
        return later

    def mismatched_rows(self, block_tokens: int) -> NDArray[np.int64]:
        """Return the rows that have too few or too many hashes for blocks of that size."""
        tokens, counts = self.prompt_tokens.astype(np.int64), self.hash_count
        return np.flatnonzero(
            (counts > 0) & ((counts < tokens // block_tokens) | (counts > -(-tokens // block_tokens)))
        )

    def part(self, rows: slice | NDArray[np.int64]) -> "Trace":
        """Return a trace of those rows, with times counted from the first of them."""
        columns = {name: getattr(self, name)[rows] for name in (*_COLUMNS, "after_line", "think_s", "first_hash")}
        # Round to microseconds, so that the file's unit and origin of time do not affect the result.
        columns["time_s"] = (columns["time_s"] - columns["time_s"][:1]).round(6)
        return replace(self, **columns)

    def faster(self, rate: float) -> "Trace":
        """Return the trace with its rate of arrivals multiplied by `rate`, and its think times divided by it."""
        if not 1e-9 <= rate <= 1e9:
            raise ValueError(f"a rate multiplies the trace's own, so it is above 0, from 1e-9 to 1e9, not {rate}")
        return replace(
            self, time_s=self.time_s / rate, think_s=self.think_s / rate if self.after_line.any() else self.think_s
        )

    def hashes_for(self, row: int, block_tokens: int) -> list[int]:
        """Return one hash for each full block of a request's prompt, for blocks of the given size.

        If the trace has another block size, a block's hash is derived from that of the trace's block in which it ends.
        """
        first, trace_block_tokens, tokens = self.first_hash.item(row), self.block_tokens, self.prompt_tokens.item(row)
        hashes = self.hashes[first : first + self.hash_count.item(row)]
        if block_tokens == trace_block_tokens or not len(hashes):
            return hashes[: tokens // trace_block_tokens].tolist()
        ends = np.arange(block_tokens - 1, min(tokens, len(hashes) * trace_block_tokens), block_tokens)
        return (hashes[ends // trace_block_tokens] ^ (ends % trace_block_tokens)).tolist()


def _link_turns(turns: list[tuple[float, int, int, int, int, float]], rows: int) -> dict[str, Any]:
    """Return the columns `after_line` and `think_s`, given the time, row, line, ids and think time of every turn."""
    after_line, think_s, latest = np.zeros(rows, np.uint64), np.zeros(rows), dict[int, int]()
    for _, row, line, turn, after, seconds in sorted(turns):
        after_line[row], think_s[row] = latest.get(after, 0) if after else 0, seconds
        latest[turn] = line
    return {"after_line": after_line, "think_s": think_s}
