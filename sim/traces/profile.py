"""Describes a trace without simulating it: its totals, lengths, rate over time and prefix reuse."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...fsm.cache.prefix import PrefixCache
from ..figures import distribution
from .reader import simulation_errors
from .trace import Trace

_PERIODS = 20
_CACHE_SIZES = 5
_QUIET_SHARE = 0.25
"""A period is quiet if its rate is below this share of the mean rate."""


def profile(trace: Trace) -> dict[str, Any]:
    """Return the statistics that `kvratchet trace --json` prints."""
    input_tokens, duration_s = int(trace.prompt_tokens.sum()), trace.duration_s
    counts, edges = np.histogram(trace.time_s, _PERIODS) if duration_s else (np.zeros(0), np.zeros(1))
    rates: list[float] = (counts / np.diff(edges)).tolist()
    has_prefixes = trace.has_hashes and not len(trace.mismatched_rows(trace.block_tokens)) and input_tokens > 0
    reusable, distinct = _unlimited_cache_use(trace) if has_prefixes else (None, 0)
    return {
        "format": trace.format,
        "requests": len(trace),
        "dropped_requests": trace.dropped_requests,
        "input_tokens": input_tokens,
        "output_tokens": int(trace.output_tokens.sum()),
        "image_tokens": int(trace.image_tokens.sum()),
        "duration_s": duration_s,
        "requests_per_s": round(len(trace) / duration_s, 6) if duration_s else None,
        "input_length": distribution(trace.prompt_tokens) | {"max": int(trace.prompt_tokens.max())},
        "output_length": distribution(trace.output_tokens) | {"max": int(trace.output_tokens.max())},
        "rate_over_time": [
            {"from_s": round(start, 6), "requests_per_s": round(rate, 6)}
            for start, rate in zip(edges.tolist(), rates, strict=False)
        ],
        "block_tokens": trace.block_tokens if trace.has_hashes else None,
        "reusable_tokens": reusable,
        "hit_ratio_by_cache_size": [
            {"tokens": size * trace.block_tokens, "hit_ratio": round(_hit_tokens(trace, size) / input_tokens, 6)}
            for size in sorted({-(-distinct // 4**step) for step in range(_CACHE_SIZES)} - {0})
        ],
        "warnings": [*map(str, simulation_errors(trace)), *trace_warnings(trace), *_profile_warnings(trace, rates)],
    }


def trace_warnings(trace: Trace) -> Iterator[str]:
    """Yield the warnings about a trace that a simulation reports too."""
    yield from trace.warnings
    if zeros := int(((trace.prompt_tokens == 0) | (trace.output_tokens == 0)).sum()):
        yield f"{zeros:,} rows have zero input or output tokens, as failed requests do; each is kept, and takes a step"


def _profile_warnings(trace: Trace, rates: list[float]) -> Iterator[str]:
    """Yield the warnings that only a profile reports."""
    if not trace.has_hashes:
        yield "it has no prefix data, so no cache can hit and kv-affinity is least-load"
    if rates and len(trace) >= 5 * _PERIODS:
        busy = next(at for at, rate in enumerate(rates) if rate >= _QUIET_SHARE * len(trace) / trace.duration_s)
        if quiet_s := busy * trace.duration_s / _PERIODS:
            yield f"a quiet start, at under {_QUIET_SHARE:.0%} of its mean rate; --window {quiet_s:g}: skips that"


def _unlimited_cache_use(trace: Trace) -> tuple[int, int]:
    """Return how many tokens an unlimited cache would hit, and how many blocks it would hold."""
    full = np.minimum(trace.hash_count, trace.prompt_tokens // trace.block_tokens).astype(np.int64)
    places = np.arange(int(full.sum()))
    places += np.repeat(trace.first_hash - (np.cumsum(full) - full), full)
    distinct = len(np.unique(trace.hashes[places]))
    return (len(places) - distinct) * trace.block_tokens, distinct


def _hit_tokens(trace: Trace, blocks: int) -> int:
    """Return how many tokens a cache of that many blocks hits when it serves the requests one by one."""
    cache, hits = PrefixCache(blocks), 0
    for row in np.flatnonzero(trace.hash_count).tolist():
        hashes = trace.hashes_for(row, trace.block_tokens)[:blocks]
        cache.use(shared := cache.leading_blocks(hashes))
        cache.publish(own := cache.take(len(hashes) - len(shared)), hashes[len(shared) :])
        cache.release(shared + own)
        hits += len(shared)
    return hits * trace.block_tokens
