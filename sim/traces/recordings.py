"""Traces that are no tables: a coordinator's log, and the result of `vllm bench serve`."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from ...events.event import TAG_FIELD
from ...events.reading import read_log
from ...events.record import APPLIED
from ...events.stores import is_url
from ...fsm.worker.protocol import Task
from ..inputs import File, InputError
from .trace import MAX_TOKENS, Arrival, Trace

_SQLITE_HEADER = b"SQLite format 3\0"
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Seconds = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class _BenchResult(msgspec.Struct):
    start_times: list[_Seconds]
    input_lens: list[_Tokens]
    output_lens: list[_Tokens]
    ttfts: list[_Seconds]
    itls: list[list[_Seconds]]
    errors: list[str | None]


def is_log(path: File) -> bool:
    if is_url(path):
        return True
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # a pipe can be read only once
        return False
    with open(path, "rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def trace_of_log(path: File) -> Trace:
    """A record's number counts as its line."""
    block_sizes: set[int] = set()

    def arrivals() -> Iterator[tuple[int, Arrival]]:
        for record in read_log(path):
            event = record.event
            if record.machine == "worker" and (size := event.get("endpoint", {}).get("block_tokens")):
                block_sizes.add(size)
            elif record.machine == "request" and event[TAG_FIELD] == "Submitted" and record.verdict == APPLIED:
                task = msgspec.convert(event["task"], Task)
                if max(task.prompt_tokens, task.output_tokens, task.image_tokens) > MAX_TOKENS:
                    raise InputError(path, record.seq, f"request {task.id!r} has over {MAX_TOKENS:,} tokens")
                yield (
                    record.seq,
                    Arrival(record.time, task.prompt_tokens, task.output_tokens, task.block_hashes, task.image_tokens),
                )

    trace = Trace.of_lines(arrivals(), 0)
    if not len(trace):
        raise InputError(path, None, "this log holds no requests: give the coordinator's")
    return replace(trace, format="kvratchet-log", block_tokens=min(block_sizes, default=16))


def is_bench_result(row: dict[str, Any]) -> bool:
    return "input_lens" in row or {"total_input_tokens", "completed"} <= row.keys()


def trace_of_bench_result(path: File, row: dict[str, Any]) -> Trace:
    """A request's place in the lists counts as its line."""
    try:
        result = msgspec.convert(row, _BenchResult)
        requests = list(zip(*msgspec.structs.astuple(result), strict=True))
    except msgspec.ValidationError as error:
        needs = "a result of vllm bench serve needs --save-detailed, and a version that saves start_times"
        raise InputError(path, None, f"{error}; {needs}" if "missing" in str(error) else str(error)) from None
    except ValueError:
        raise InputError(
            path, None, "its lists of start_times, lengths, ttfts, itls and errors differ in length"
        ) from None
    # One that failed before it was sent has no start.
    began_s = min((start for start in result.start_times if start), default=0)
    arrivals: list[Arrival] = []
    for start, prompt, output, ttft, gaps, error in requests:
        ttft_s = math.nan if error or not output else ttft
        arrivals.append(Arrival(start or began_s * bool(error), prompt, output, (), 0, ttft_s, ttft_s + sum(gaps)))
    return replace(Trace.of(arrivals, 16), format="vllm-bench")
