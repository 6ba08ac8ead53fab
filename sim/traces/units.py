"""Checks that a trace's times fit the unit that its format assumes. Tools reuse a format's fields with other units."""

import shlex

import numpy as np

from .formats import UNITS_PER_S, Format
from .trace import Trace

_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_UNIX_TIMES_S = (1.5e9, 2.2e9)
"""From 2017 to 2039."""
_ENOUGH_TIMES = 20
_HOUR_S, _DAY_S = 3600, 86_400
_SLOWEST_TOKEN_S = 2


def unit_doubt(trace: Trace, format: Format, first_time: object) -> str | None:
    """Returns why the times may be in another unit, and the options that settle it, or None if they fit.

    `first_time` is the first row's time as the file gives it, before any unit is applied.
    """
    if format.name == "mapped" or format.unit is None or not isinstance(first_time, int | float):
        return None
    unit = format.unit
    for other, per_s in UNITS_PER_S.items():
        if _UNIX_TIMES_S[0] <= first_time / per_s <= _UNIX_TIMES_S[1]:
            why = f"its first time, {first_time}, looks like {_NAMES[other]} since 1970"
            return None if other == unit else _advice(trace, format, why, other)
    timed = (trace.output_tokens > 1) & (trace.e2e_s > trace.ttft_s)
    if timed.any():  # The speed of tokens says more than that of arrivals.
        token_s = float(np.median((trace.e2e_s - trace.ttft_s)[timed] / (trace.output_tokens[timed] - 1)))
        why = f"a token would then take {token_s:,.1f} s"
        return (
            _advice(trace, format, why, _finer(unit, token_s, _SLOWEST_TOKEN_S)) if token_s > _SLOWEST_TOKEN_S else None
        )
    gaps_s = np.diff(trace.time_s)
    gaps_s = gaps_s[gaps_s > 0]
    if not len(gaps_s):
        return None
    in_units = gaps_s * UNITS_PER_S[unit]
    is_whole = bool((np.abs(in_units - in_units.round()) < 1e-4).all())
    if unit == "ms" and _is_too_dense(trace, is_whole, len(gaps_s) + 1):
        return _advice(trace, format, f"its {len(trace):,} requests would then arrive in {trace.duration_s:.3g} s", "s")
    gap_s = float(np.median(gaps_s))
    if len(gaps_s) + 1 >= _ENOUGH_TIMES and _is_too_sparse(trace, format, is_whole, gap_s):
        return _advice(trace, format, f"its requests would then be {gap_s:,.0f} s apart", _finer(unit, gap_s, 10))
    return None


def _is_too_dense(trace: Trace, is_whole: bool, distinct_times: int) -> bool:
    """Whether milliseconds give a short rush where seconds give an ordinary trace. Mooncake writes no fractions."""
    per_s, length_as_seconds = (len(trace) - 1) / trace.duration_s, trace.duration_s * 1000
    if is_whole:
        longest_s = (8 if per_s >= 2000 else 1) * _DAY_S
        return per_s >= 500 and distinct_times >= _ENOUGH_TIMES and length_as_seconds <= longest_s
    return per_s >= 50 and length_as_seconds <= 8 * _DAY_S


def _is_too_sparse(trace: Trace, format: Format, is_whole: bool, gap_s: float) -> bool:
    """Whether the usual gap between arrivals is longer than a served model's."""
    if format.name == "burstgpt":  # The public files have whole seconds, and quiet days.
        return gap_s >= 300
    is_odd = (is_whole and format.unit == "s") or trace.duration_s > _DAY_S
    return trace.duration_s >= _HOUR_S and gap_s >= (10 if is_odd else 100)


def _finer(unit: str, seconds: float, most_s: float) -> str:
    """Returns the first unit finer than `unit` in which what was read as `seconds` takes at most `most_s`."""
    finer = [other for other, per_s in UNITS_PER_S.items() if per_s > UNITS_PER_S[unit]]
    return next((other for other in finer if seconds * UNITS_PER_S[unit] / UNITS_PER_S[other] <= most_s), "ns")


def _advice(trace: Trace, format: Format, why: str, likely: str) -> str:
    is_measured = not (np.isnan(trace.ttft_s).all() and np.isnan(trace.e2e_s).all())
    is_used = {"hashes": trace.has_hashes, "first_token": is_measured, "last_token": is_measured}
    fields = {**format.fields, "time": f"{format.fields['time']}:{likely}"}
    named = ",".join(f"{meaning}={field}" for meaning, field in fields.items() if is_used.get(meaning, True))
    size = f" --trace-block-tokens {format.block_tokens}" * (trace.has_hashes and format.block_tokens != 512)
    return (
        f"the unit of {format.fields['time']} is in doubt: the {format.name} format has {_NAMES[format.unit or 's']},"
        f" but {why}. For {_NAMES[likely]}, give --map {shlex.quote(named)}{size};"
        f" if {_NAMES[format.unit or 's']} are right, give the same with :{format.unit}"
    )
