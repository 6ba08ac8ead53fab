"""From a user's file to a trace."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, dropwhile, islice
from typing import Any

import numpy as np

from ...events.log.locations import shown
from ..inputs import File, InputError, open_text
from .cells import AMBIGUOUS, Cells, is_missing
from .formats import FORMATS, REQUIRED, Format, mapped_format
from .lines import Lines, numbered_lines
from .recordings import is_bench_result, is_log, trace_of_bench_result, trace_of_log
from .tables import MAX_TITLE_CHARACTERS, MAX_TITLE_LINES, Table, csv_table, json_objects, json_table
from .trace import MAX_TOKENS, Arrival, TooLongError, Trace
from .units import unit_doubt

MAX_GAP_DAYS = 7
"""Heartbeats go on through a gap, so a row on another clock would keep a run busy for days."""
_JSON = re.compile(r'\{|\[\s*(\{|$)|(?!#|.*"").*\w":')
"""How a row or an array begins, or what is left of a damaged row. A cell of CSV has its quotes doubled."""
_FEWEST_ROWS_WITH_TOTALS = 6
"""Among fewer, a request may be the sum of the others by chance."""
_BLOCK_SIZES = [2**power for power in range(17)]


def read_trace(
    path: File,
    *,
    map: str | None = None,
    window: tuple[float, float] | None = None,
    block_tokens: int | None = None,
    image_tokens: int = 576,
) -> Trace:
    """The options are those of the command line. Raises `InputError` for the file, and `ValueError` for an option."""
    if not (0 < (1 if block_tokens is None else block_tokens) <= MAX_TOKENS and 0 < image_tokens <= MAX_TOKENS):
        raise ValueError(f"a block and an image each have 1 to {MAX_TOKENS:,} tokens")
    if not isinstance(map, str | None) or isinstance(window, str):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise TypeError('map is text, as in "time=at:ms,input=prompt,output=answer", and window is (from_s, to_s)')
    formats = FORMATS if map is None else [mapped_format(map)]
    try:
        trace = trace_of_log(path) if is_log(path) else _read_text(path, formats, image_tokens)
    except TooLongError as error:
        raise InputError(path, *error.args) from None
    if not len(trace):
        raise InputError(path, None, "it holds no requests")
    trace = _with_block_size(replace(trace, source=shown(path)), block_tokens)
    return trace if window is None else within(trace, *window)


def within(trace: Trace, start_s: float, end_s: float) -> Trace:
    part = trace.part(slice(*np.searchsorted(trace.time_s, [start_s, end_s]).tolist()))
    if not len(part):
        cause = f"no request arrives from {start_s:g} to {end_s:g} s; the last does at {trace.duration_s:g} s"
        raise InputError(trace.source, None, cause)
    return part


def obstacles(trace: Trace) -> Iterator[InputError]:
    """To simulating it. It can be described all the same."""
    for row in trace.misfits(trace.block_tokens)[:1]:
        has = f"its {trace.prompt_tokens[row]} tokens and {trace.hash_count[row]} hashes"
        fitting = _fitting_block_sizes(trace)
        advice = f"--trace-block-tokens {fitting[0]} fits every row" if fitting else "give --trace-block-tokens"
        cause = f"a block size of {trace.block_tokens} does not fit {has}; {advice}"
        yield InputError(trace.source, trace.line.item(row), cause)
    for before in np.flatnonzero(np.diff(trace.time_s) > MAX_GAP_DAYS * 86_400)[:1]:
        cause = f"it comes over {MAX_GAP_DAYS} days after the one before it, on line {trace.line[before]}"
        yield InputError(trace.source, trace.line.item(before + 1), f"{cause}: check its time, or give --window")


def _read_text(path: File, formats: Sequence[Format], image_tokens: int) -> Trace:
    with open_text(path) as file:
        lines = dropwhile(lambda line: line[1].isspace(), numbered_lines(path, file))
        head = list(_head(lines))
        if not head:
            raise InputError(path, None, "it holds no requests")
        if (start := _start_of_json([line[:MAX_TITLE_CHARACTERS].strip() for _, line in head])) is None:
            table = csv_table(path, head, lines, formats)
        else:
            objects = json_objects(path, chain(head[start:], lines))
            first = list(islice(objects, 1))
            if first and is_bench_result(first[0][1]):
                for number, _ in objects:
                    raise InputError(path, number, "a second result begins here: keep one in each file")
                return trace_of_bench_result(path, first[0][1])
            table = json_table(path, chain(first, objects), formats)
        cells = Cells(table.delimiter, table.format.unit)
        trace = Trace.of_lines(_arrivals(path, table, cells, image_tokens), table.format.block_tokens)
    if line := _line_of_totals(trace):
        raise InputError(path, line, "this row holds the totals of those above it, and is no request: remove it")
    if doubt := unit_doubt(trace, table.format, cells.origin):
        raise InputError(path, None, doubt)
    return replace(trace, format=table.format.name)


def _line_of_totals(trace: Trace) -> int | None:
    """Returns the last row's line if both its counts are the sums of the others', as at the foot of a spreadsheet."""
    if len(trace) < _FEWEST_ROWS_WITH_TOTALS:
        return None
    last = int(trace.line.argmax())
    is_sum = (0 < 2 * counts.item(last) == counts.sum() for counts in (trace.prompt_tokens, trace.output_tokens))
    return trace.line.item(last) if all(is_sum) else None


def _head(lines: Lines) -> Lines:
    """Takes the first lines, among which the header or the first row of JSON must be."""
    characters = 0
    for number, line in islice(lines, MAX_TITLE_LINES):
        yield number, line
        if (characters := characters + len(line)) > MAX_TITLE_CHARACTERS:
            return


def _start_of_json(lines: list[str]) -> int | None:
    """Below any title. Two delimiters make a line a header, unless JSON comes next."""
    lines_are_json = [bool(_JSON.match(line)) for line in lines]
    for at, line in enumerate(lines):
        if lines_are_json[at]:
            return at
        following = next((later for later in range(at + 1, len(lines)) if lines[later]), at)
        if not line.startswith("#") and max(map(line.count, ",;\t|")) > 1 and not lines_are_json[following]:
            break
    return None


def _arrivals(path: File, table: Table, cells: Cells, image_tokens: int) -> Iterator[tuple[int, Arrival]]:
    fields = table.format.fields
    others: dict[str, Callable[[Any], Any]] = {"hashes": cells.hashes}
    others |= dict.fromkeys(("time", "first_token", "last_token"), cells.time_s)
    readers = [(meaning, others.get(meaning, cells.count), meaning in REQUIRED) for meaning in fields]
    for number, values in table.rows:
        row: dict[str, Any] = {}
        cells.line = number
        for (meaning, read, is_required), value in zip(readers, values, strict=True):
            try:
                if is_required or not is_missing(value):
                    row[meaning] = read(value)
            except ValueError as error:
                cause = "is missing" if value is None or value == "" else f"is {value!r:.60}, {error}"
                raise InputError(path, number, f"{fields[meaning]} {cause}") from None
        time_s, images = row["time"], row.get("images", 0) * image_tokens
        ttft_s, e2e_s = row.get("first_token", math.nan) - time_s, row.get("last_token", math.nan) - time_s
        if ttft_s < 0 or e2e_s < 0 or e2e_s < ttft_s:
            order = ", ".join(fields[meaning] for meaning in ("time", "first_token", "last_token"))
            raise InputError(path, number, f"{order} must be on one clock, and in that order")
        if images > MAX_TOKENS:
            raise InputError(path, number, f"its images come to over {MAX_TOKENS:,} tokens")
        yield number, Arrival(time_s, row["input"], row["output"], row.get("hashes", ()), images, ttft_s, e2e_s)
    for number, text in cells.doubts():
        raise InputError(path, number, f"it has {text!r}, {AMBIGUOUS}")


def _with_block_size(trace: Trace, given: int | None) -> Trace:
    size = trace.block_tokens
    if given is None and len(trace.misfits(size)) and len(fitting := _fitting_block_sizes(trace)) == 1:
        warning = f"a block size of {size} does not fit its hashes; {fitting[0]} does, and is used"
        return replace(trace, block_tokens=fitting[0], warnings=[*trace.warnings, warning])
    return replace(trace, block_tokens=given or size)


def _fitting_block_sizes(trace: Trace) -> list[int]:
    return [size for size in _BLOCK_SIZES if not len(trace.misfits(size))]
