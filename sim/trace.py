"""Traces: when requests arrive, and what they ask for."""

import math
import os
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from .inputs import InputError, read_lines

MOONCAKE_BLOCK_TOKENS = 512
MAX_TOKENS = 100_000_000
MAX_GAP_DAYS = 7
"""Heartbeats go on through a gap, so a row on another clock would keep a run busy for days."""


class Arrival(Struct, frozen=True, gc=False):
    time_s: float
    prompt_tokens: int
    output_tokens: int
    block_hashes: tuple[int, ...] | None = None
    """Chained, one for each block of the prompt. None if the trace does not say."""


@dataclass(frozen=True)
class Trace:
    arrivals: list[Arrival]
    """In the file's order, which need not be that of time."""
    block_tokens: int

    def hashes_for(self, arrival: Arrival, block_tokens: int) -> tuple[int, ...]:
        """One hash for each full block of that size. A block is known by the trace's block that it ends in."""
        hashes, ours = arrival.block_hashes or (), self.block_tokens
        if len(set(hashes)) < len(hashes):  # equal tokens at two places in a prompt have different KV
            first_at: dict[int, int] = {}
            hashes = tuple(h if first_at.setdefault(h, at) == at else hash((h, at)) for at, h in enumerate(hashes))
        if block_tokens == ours:
            return hashes[: arrival.prompt_tokens // ours]
        ends = range(block_tokens - 1, min(arrival.prompt_tokens, len(hashes) * ours), block_tokens)
        return tuple((hashes[end // ours] * ours + end % ours) % (2**61 - 1) for end in ends)


_Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


class _MooncakeRow(Struct, gc=False):
    timestamp: float
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: tuple[int, ...] | None = None


def read_mooncake(path: str | os.PathLike[str]) -> Trace:
    """JSON Lines with `timestamp` in milliseconds, `input_length`, `output_length` and `hash_ids`."""
    decode = msgspec.json.Decoder(_MooncakeRow, strict=False).decode
    rows: list[_MooncakeRow] = []
    line_at: dict[float, int] = {}
    for number, line in enumerate(read_lines(path), 1):
        if line.isspace():
            continue
        try:
            rows.append(row := decode(line))
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(path, number, f"not a row of a Mooncake trace (JSON Lines): {error}") from None
        if problem := _problem(row):
            raise InputError(path, number, problem)
        line_at.setdefault(row.timestamp, number)
    if not rows:
        raise InputError(path, None, "it holds no requests")
    times = sorted(line_at)
    for earlier, later in pairwise(times):
        if later - earlier > MAX_GAP_DAYS * 86_400_000:
            cause = f"timestamp is over {MAX_GAP_DAYS} days after the one before it, on line {line_at[earlier]}"
            raise InputError(path, line_at[later], cause)
    start = times[0]
    arrivals = [
        Arrival((r.timestamp - start) / 1000, r.input_length, r.output_length, r.hash_ids or None) for r in rows
    ]
    return Trace(arrivals, MOONCAKE_BLOCK_TOKENS)


def _problem(row: _MooncakeRow) -> str | None:
    if not math.isfinite(row.timestamp):
        return f"timestamp is {row.timestamp}"
    if not row.hash_ids:
        return None
    blocks = row.input_length / MOONCAKE_BLOCK_TOKENS
    if not math.floor(blocks) <= len(row.hash_ids) <= math.ceil(blocks):
        return (
            f"{row.input_length} tokens make {math.ceil(blocks)} blocks of {MOONCAKE_BLOCK_TOKENS},"
            f" but there are {len(row.hash_ids)} hash_ids"
        )
    if min(row.hash_ids) < -(2**63) or max(row.hash_ids) >= 2**64:
        return "hash_ids must fit in 64 bits"
    return None
