"""Reads a trace from a user's file, and checks whether it can be simulated."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np

from ...events.log.locations import display_location
from ..inputs import File, InputError, open_text
from .agent_sessions import is_agent_session, trace_of_agent_sessions
from .cells import AMBIGUOUS_ADVICE, CellParser, is_missing
from .formats import FORMATS, Format, mapped_format
from .lines import Lines, numbered_lines
from .recordings import (
    is_aiperf_record,
    is_bench_result,
    is_log,
    trace_of_aiperf_export,
    trace_of_bench_result,
    trace_of_log,
)
from .tables import MAX_TITLE_CHARACTERS, MAX_TITLE_LINES, Table, csv_table, json_objects, json_table
from .trace import MAX_TOKENS, Arrival, TooLongError, Trace
from .units import unit_error

MAX_GAP_DAYS = 7
"""The longest gap that is simulated. Heartbeats continue through a gap, so a wrong time could stall a run for days."""
_JSON = re.compile(r'\{|\[\s*(\{|$)|(?!#|.*"").*\w":')
"""Matches the start of a JSON row or array, or the remains of a damaged row. Doubled quotes mark a CSV cell instead."""
_FEWEST_ROWS_WITH_TOTALS = 6
"""With fewer rows, a real request may equal the sum of the others by chance."""
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_WORKBOOK_HEADERS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_BLOCK_SIZES = [2**power for power in range(17)]


def read_trace(
    path: File,
    *,
    map: str | None = None,
    window: tuple[float, float] | None = None,
    block_tokens: int | None = None,
    image_tokens: int = 576,
) -> Trace:
    """Read a trace of requests from a file.

    The file may be CSV, JSON Lines or a JSON array, a result of `vllm bench serve --save-detailed`, aiperf's
    `profile_export.jsonl`, one of WEKA's agent sessions, or a coordinator's log. A table's format is recognised from
    its fields: `mooncake`, `qwen-bailian`, `azure`, `burstgpt`, `vidur` or `measured-run`. No row is dropped: a bad or
    ambiguous one raises an error.

    Args:
        path: The file, a folder of WEKA's sessions, or a log's URL. Text must be UTF-8, and a name that ends in `.gz`
            is read as gzip.
        map: Names the fields of any other format, as in `"time=created_at:ms,input=prompt,output=completion"`. A time
            is a date, or a number whose unit (`s`, `ms`, `us`, `ns` or `d` for days) follows the colon. `hashes=` may
            name a list of block ids, and `images=` a count. `first_token=` and `last_token=`, on the same clock as
            `time`, make the trace a measured run. `session=` names a conversation's id, or `id=` and `parent=` name a
            turn's own id and that of the turn before. `think=` is the time since that turn ended, with its unit. A
            nested JSON field is named with dots.
        window: Keeps only the requests from `window[0]` up to `window[1]` seconds after the first request.
        block_tokens: How many tokens each block id covers. The default is the format's size. If that does not fit the
            rows and exactly one power of two does, that one is used, with a warning.
        image_tokens: How many tokens each image counts as.

    Returns:
        The trace, for `simulate` and `sweep`. Its requests are sorted by time, and the first arrives at 0.

    Raises:
        InputError: The file cannot be read, has a bad row, seems to use another unit of time than its format, or has no
            request in the window. A trace may have 100,000,000 requests and 1,000,000,000 block ids.
        ValueError: `map` is malformed, or `block_tokens` or `image_tokens` is not from 1 to 100,000,000.
        TypeError: `map` is not text, or `window` is text.
    """
    if not (0 < (1 if block_tokens is None else block_tokens) <= MAX_TOKENS and 0 < image_tokens <= MAX_TOKENS):
        raise ValueError(f"a block and an image each have 1 to {MAX_TOKENS:,} tokens")
    if not isinstance(map, str | None) or isinstance(window, str):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise TypeError('map is text, as in "time=at:ms,input=prompt,output=answer", and window is (from_s, to_s)')
    formats = FORMATS if map is None else [mapped_format(map)]
    try:
        if is_log(path):
            trace = trace_of_log(path)
        elif os.path.isdir(path):
            trace = trace_of_agent_sessions(_sessions_in_folder(Path(path)))
        elif _is_workbook(path):
            raise InputError(path, None, "it is a spreadsheet's workbook: export the sheet as CSV (UTF-8)")
        else:
            trace = _read_text(path, formats, image_tokens)
    except TooLongError as error:
        raise InputError(path, *error.args) from None
    if not len(trace):
        raise InputError(path, None, "it holds no requests")
    trace = _with_block_size(replace(trace, source=display_location(path)), block_tokens)
    return trace if window is None else select_window(trace, *window)


def select_window(trace: Trace, start_s: float, end_s: float) -> Trace:
    """Return the requests that arrive from `start_s` up to `end_s`. Raises `InputError` if there are none."""
    part = trace.part(slice(*np.searchsorted(trace.time_s, [start_s, end_s]).tolist()))
    if not len(part):
        cause = f"no request arrives from {start_s:g} to {end_s:g} s; the last does at {trace.duration_s:g} s"
        raise InputError(trace.source, None, cause)
    return part


def simulation_errors(trace: Trace) -> Iterator[InputError]:
    """Yield the errors that prevent simulating the trace: a wrong block size, or too long a gap.

    Such a trace can still be profiled.
    """
    for row in trace.mismatched_rows(trace.block_tokens)[:1]:
        has = f"its {trace.prompt_tokens[row]} tokens and {trace.hash_count[row]} hashes"
        fitting = _fitting_block_sizes(trace)
        advice = f"--trace-block-tokens {fitting[0]} fits every row" if fitting else "give --trace-block-tokens"
        cause = f"a block size of {trace.block_tokens} does not fit {has}; {advice}"
        yield InputError(trace.source, trace.line.item(row), cause)
    for before in np.flatnonzero(np.diff(trace.time_s) > MAX_GAP_DAYS * 86_400)[:1]:
        cause = f"it comes over {MAX_GAP_DAYS} days after the one before it, on line {trace.line[before]}"
        yield InputError(trace.source, trace.line.item(before + 1), f"{cause}: check its time, or give --window")


def _is_workbook(path: File) -> bool:
    """Return whether the file is a spreadsheet's workbook. Its name is not enough, as some tools call a CSV `.xls`."""
    if not (os.fspath(path).lower().endswith(_WORKBOOK_SUFFIXES) and os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(4) in _WORKBOOK_HEADERS


def _read_text(path: File, formats: Sequence[Format], image_tokens: int) -> Trace:
    """Read a trace from CSV or JSON."""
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
            if first and is_agent_session(first[0][1]):
                return trace_of_agent_sessions((path, row) for _, row in chain(first, objects))
            if first and is_aiperf_record(first[0][1]):
                return trace_of_aiperf_export(path, chain(first, objects))
            table = json_table(path, chain(first, objects), formats)
        parser = CellParser(table.delimiter, table.format.unit)
        trace = Trace.of_lines(_arrivals(path, table, parser, image_tokens), table.format.block_tokens)
    if line := _line_of_totals(trace):
        raise InputError(path, line, "this row holds the totals of those above it, and is no request: remove it")
    if message := unit_error(trace, table.format, parser.origin, parser.reach):
        raise InputError(path, None, message)
    return replace(trace, format=table.format.name)


def _sessions_in_folder(folder: Path) -> Iterator[tuple[File, dict[str, Any]]]:
    """Yield the JSON objects of a folder's files, in the order of their names. Hidden files are skipped."""
    paths = sorted(path for pattern in ("[!.]*.json", "[!.]*.json.gz") for path in folder.glob(pattern))
    if not paths:
        raise InputError(
            folder, None, "it is a folder, and has no .json files of agents' sessions: give a trace's file"
        )
    for path in paths:
        with open_text(path) as file:
            lines = dropwhile(lambda line: line[1].isspace(), numbered_lines(path, file))
            if not (first := list(islice(lines, 1))):
                raise InputError(path, None, "it is empty")
            yield from ((path, row) for _, row in json_objects(path, chain(first, lines)))


def _line_of_totals(trace: Trace) -> int | None:
    """Return the last row's line if both its counts are the sums of the others', as in a spreadsheet's totals."""
    if len(trace) < _FEWEST_ROWS_WITH_TOTALS:
        return None
    last = int(trace.line.argmax())
    is_sum = (0 < 2 * counts.item(last) == counts.sum() for counts in (trace.prompt_tokens, trace.output_tokens))
    return trace.line.item(last) if all(is_sum) else None


def _head(lines: Lines) -> Lines:
    """Yield the file's first lines, which must include the header or the first row of JSON."""
    characters = 0
    for number, line in islice(lines, MAX_TITLE_LINES):
        yield number, line
        if (characters := characters + len(line)) > MAX_TITLE_CHARACTERS:
            return


def _start_of_json(lines: list[str]) -> int | None:
    """Return the index of the first line of JSON below any title, or None if the file is CSV.

    A line with two or more of one delimiter is taken for a CSV header, unless JSON follows it.
    """
    lines_are_json = [bool(_JSON.match(line)) for line in lines]
    for at, line in enumerate(lines):
        if lines_are_json[at]:
            return at
        following = next((later for later in range(at + 1, len(lines)) if lines[later]), at)
        if not line.startswith("#") and max(map(line.count, ",;\t|")) > 1 and not lines_are_json[following]:
            break
    return None


def _arrivals(path: File, table: Table, parser: CellParser, image_tokens: int) -> Iterator[tuple[int, Arrival]]:
    """Parse each row of the table, and yield its line number and its arrival."""
    fields = table.format.fields
    others: dict[str, Callable[[Any], Any]] = {
        "hashes": parser.hashes,
        "think": partial(parser.think_s, table.format.think_unit),
    }
    others |= dict.fromkeys(("session", "id", "parent"), parser.turn_id)
    others |= dict.fromkeys(("time", "first_token", "last_token"), parser.time_s)
    readers = [(meaning, others.get(meaning, parser.count), meaning in ("input", "output")) for meaning in fields]
    latest_s, are_times_optional = dict[int, float](), "time" in table.format.optional
    unseen = fields.keys() & (table.format.optional if table.format.name == "mapped" else ())
    for number, values in table.rows:
        row: dict[str, Any] = {}
        parser.line = number
        for (meaning, read, is_required), value in zip(readers, values, strict=True):
            try:
                if is_required or not is_missing(value):
                    row[meaning] = read(value)
            except ValueError as error:
                cause = "is missing" if value is None or value == "" else f"is {value!r:.60}, {error}"
                raise InputError(path, number, f"{fields[meaning]} {cause}") from None
        session, think_s, images = (
            row.get("session", 0),
            row.get("think", math.nan),
            row.get("images", 0) * image_tokens,
        )
        if (time_s := row.get("time")) is None:
            if not (session in latest_s or (session and are_times_optional)):
                given = values[list(fields).index("time")]
                cause = f"is {given!r:.60}, not a number or a date" if given else "is missing"
                raise InputError(path, number, f"{fields['time']} {cause}")
            time_s = latest_s[session] + row.get("think", 0) if session in latest_s else 0
        if session:
            latest_s[session] = time_s
        ttft_s, e2e_s = row.get("first_token", math.nan) - time_s, row.get("last_token", math.nan) - time_s
        if ttft_s < 0 or e2e_s < 0 or e2e_s < ttft_s:
            order = ", ".join(fields[meaning] for meaning in ("time", "first_token", "last_token"))
            raise InputError(path, number, f"{order} must be on one clock, and in that order")
        if images > MAX_TOKENS:
            raise InputError(path, number, f"its images come to over {MAX_TOKENS:,} tokens")
        turn = row.get("id", session), row.get("parent", session), think_s
        yield number, Arrival(time_s, row["input"], row["output"], row.get("hashes", ()), images, ttft_s, e2e_s, *turn)
        unseen.difference_update(row)
    if unseen:
        raise InputError(path, None, f"--map names {fields[min(unseen)]!r}, and no row has a value for it")
    if rounded := parser.rounded_time():
        number, text = rounded
        cause = f"{fields['time']} is {text!r}, as in other rows, because a spreadsheet has rounded the times"
        advice = "in the original data, format the column as a number with no exponent, and export it again"
        raise InputError(path, number, f"{cause}: {advice}")
    for number, text in parser.ambiguous_numbers():
        raise InputError(path, number, f"it has {text!r}, {AMBIGUOUS_ADVICE}")


def _with_block_size(trace: Trace, given: int | None) -> Trace:
    """Return the trace with the given block size.

    If none is given, the format's size is kept, unless it does not fit the hashes and exactly one other size does.
    """
    size = trace.block_tokens
    if given is None and len(trace.mismatched_rows(size)) and len(fitting := _fitting_block_sizes(trace)) == 1:
        warning = f"a block size of {size} does not fit its hashes; {fitting[0]} does, and is used"
        return replace(trace, block_tokens=fitting[0], warnings=[*trace.warnings, warning])
    return replace(trace, block_tokens=given or size)


def _fitting_block_sizes(trace: Trace) -> list[int]:
    return [size for size in _BLOCK_SIZES if not len(trace.mismatched_rows(size))]
