"""Checks that a trace's times fit the unit that its format assumes. Tools reuse a format's fields with other units."""

import shlex

import numpy as np

from .formats import UNITS_PER_S, Format
from .trace import Trace

_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_UNIX_TIMES_S = (1.5e9, 2.2e9)
"""The range of plausible Unix times, from 2017 to 2039."""
_ENOUGH_TIMES = 20
"""With fewer distinct times than this, the rate of arrivals is not checked."""
_SLOWEST_TOKEN_S = 2
"""The longest plausible median time per token."""
_BURST_PER_S, _LONGEST_BURST_S = 1000, 100
"""Seconds that are misread as milliseconds give a short burst: a day at one request a second takes 86 s."""
_BUSY_SLICE_PER_S = 20
_HOUR_S = 3600
_LONGEST_GAP_S, _LONGEST_BURSTGPT_GAP_S = 100, 300
"""The longest plausible median gap between requests. BurstGPT's is longer, because its public files have quiet days."""
_SERIAL_DATES = (42_736, 51_136)
"""The years 2017 to 2039 as a spreadsheet's serial dates, which count days."""
_FEWEST_IN_A_DAY, _SERIAL_SPAN_DAYS = 100, (10, 1000)
"""Times are taken for serial dates if they span up to 10 days, or up to 1,000 days with 100 requests a day."""


def unit_error(trace: Trace, format: Format, first_time: object, reach: float) -> str | None:
    """Return an error message if the times seem to be in another unit than the format's, or None if they fit.

    The message gives the reason, and the command-line options for either unit. `first_time` is the first row's time as
    the file gives it, before any unit is applied, and `reach` is how far the other times are from it.
    """
    if format.unit is None or format.unit == "d" or not isinstance(first_time, int | float):
        return None
    if message := _serial_date_error(trace, format, first_time, reach):
        return message
    if format.name == "mapped":
        return None
    unit = format.unit
    requests_per_s = (len(trace) - 1) / trace.duration_s if trace.duration_s else 0
    for other in _UNIT_NAMES:
        # Milliseconds from day 17 to day 25 of a trace look like Unix seconds, so the rate must be high too.
        may_be_slice = (unit, other) == ("ms", "s") and requests_per_s < _BUSY_SLICE_PER_S
        if _UNIX_TIMES_S[0] <= first_time / UNITS_PER_S[other] <= _UNIX_TIMES_S[1] and not may_be_slice:
            why = f"its first time, {first_time}, looks like {_UNIT_NAMES[other]} since 1970"
            return None if other == unit else _error_message(trace, format, why, other)
    if (token_s := _median_token_s(trace)) is not None:  # This is better evidence than the rate of arrivals.
        why = f"a token would then take {token_s:,.1f} s"
        return (
            _error_message(trace, format, why, _finer_unit(unit, token_s, _SLOWEST_TOKEN_S))
            if token_s > _SLOWEST_TOKEN_S
            else None
        )
    gaps_s = np.diff(trace.time_s)
    gaps_s = gaps_s[gaps_s > 0]
    if len(gaps_s) + 1 < _ENOUGH_TIMES:
        return None
    if unit == "ms" and round(requests_per_s) >= _BURST_PER_S and trace.duration_s <= _LONGEST_BURST_S:
        why = f"its {len(trace):,} requests would then arrive in {trace.duration_s:.3g} s"
        return _error_message(trace, format, why, "s")
    gap_s = float(np.median(gaps_s))
    longest_gap_s = _LONGEST_BURSTGPT_GAP_S if format.name == "burstgpt" else _LONGEST_GAP_S
    if gap_s >= longest_gap_s and trace.duration_s >= _HOUR_S:
        return _error_message(
            trace, format, f"its requests would then be {gap_s:,.0f} s apart", _finer_unit(unit, gap_s, 10)
        )
    return None


def _serial_date_error(trace: Trace, format: Format, first_time: float, days: float) -> str | None:
    """Return an error message if the times look like a spreadsheet's serial dates, or else None."""
    most_days = np.clip((len(trace) - 1) / _FEWEST_IN_A_DAY, *_SERIAL_SPAN_DAYS)
    if not (_SERIAL_DATES[0] <= first_time <= _SERIAL_DATES[1] and 0 < days <= most_days):
        return None
    own, per_s = _UNIT_NAMES[format.unit or "s"], UNITS_PER_S[format.unit or "s"]
    if (_median_token_s(trace) or 0) * per_s / UNITS_PER_S["d"] > _SLOWEST_TOKEN_S:
        return None  # If the times were days, the tokens would be far too slow.
    return (
        f"the unit of {format.fields['time']} is in doubt: its first time, {first_time}, looks like a spreadsheet's"
        f" date, which counts days, and in {own} all {len(trace):,} requests would arrive in {days / per_s:.3g} s."
        f" If the times are dates, give {_map_options(trace, format, 'd')};"
        f" if they are {own}, subtract {int(first_time)} from each"
    )


def _median_token_s(trace: Trace) -> float | None:
    """Return the median time per token, or None if the trace has no token times."""
    timed = (trace.output_tokens > 1) & (trace.e2e_s > trace.ttft_s)
    tokens_s = (trace.e2e_s - trace.ttft_s)[timed] / (trace.output_tokens[timed] - 1)
    return float(np.median(tokens_s)) if timed.any() else None


def _finer_unit(unit: str, seconds: float, most_s: float) -> str:
    """Return the first unit finer than `unit` in which what was read as `seconds` takes at most `most_s`."""
    finer = [other for other, per_s in UNITS_PER_S.items() if per_s > UNITS_PER_S[unit]]
    return next((other for other in finer if seconds * UNITS_PER_S[unit] / UNITS_PER_S[other] <= most_s), "ns")


def _error_message(trace: Trace, format: Format, why: str, suspected: str) -> str:
    own = format.unit or "s"
    return (
        f"the unit of {format.fields['time']} is in doubt: the {format.name} format has {_UNIT_NAMES[own]}, but {why}."
        f" If the times are {_UNIT_NAMES[own]}, give {_map_options(trace, format, own)};"
        f" if they are {_UNIT_NAMES[suspected]}, give {_map_options(trace, format, suspected)}"
    )


def _map_options(trace: Trace, format: Format, unit: str) -> str:
    """Return the command-line options that read the file as this format, with its times in `unit`."""
    is_measured = not (np.isnan(trace.ttft_s).all() and np.isnan(trace.e2e_s).all())
    is_used = {"hashes": trace.has_hashes, "first_token": is_measured, "last_token": is_measured}
    is_used |= dict.fromkeys(("session", "id", "parent"), bool(trace.after_line.any()))
    is_used["think"] = not np.isnan(trace.think_s[trace.after_line > 0]).all()
    units = {"time": f":{unit}", "think": f":{format.think_unit}"}
    fields = {meaning: field + units.get(meaning, "") for meaning, field in format.fields.items()}
    named = ",".join(f"{meaning}={field}" for meaning, field in fields.items() if is_used.get(meaning, True))
    size = f" --trace-block-tokens {format.block_tokens}" * (trace.has_hashes and format.block_tokens != 512)
    return f"--map {shlex.quote(named)}{size}"
