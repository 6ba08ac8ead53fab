"""Reads the traces that are not tables: a coordinator's log, and the results of `vllm bench serve` and aiperf."""

import math
import os
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ...events.event import TAG_FIELD
from ...events.log.locations import is_url, open_log
from ...events.log.reading import StoredRecord
from ...events.record import APPLIED
from ...fsm.serving.worker_protocol import Task
from ..inputs import File, InputError
from .retention import dropped_from, kept_records, requests_text
from .trace import MAX_TOKENS, Arrival, Trace

_SQLITE_HEADER = b"SQLite format 3\0"
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Seconds = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class _BenchResult(msgspec.Struct):
    """The lists of a detailed `vllm bench serve` result. Each has one entry for each request."""

    start_times: list[_Seconds]
    input_lens: list[_Tokens]
    output_lens: list[_Tokens]
    ttfts: list[_Seconds]
    itls: list[list[_Seconds]]
    """The gaps between each request's tokens."""
    errors: list[str | None]


def is_log(path: File) -> bool:
    """Return whether the path is a log's URL or an SQLite file."""
    if is_url(path):
        return True
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # A pipe can be read only once.
        return False
    with open(path, "rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def trace_of_log(path: File) -> Trace:
    """Return the requests of the period that the log covers in full. A record's number counts as its line."""
    with closing(open_log(path, "read")) as store:
        dropped = dropped_from(store)
        coordinators = [each for each in dropped.values() if each.requests != 0]
        # Where several coordinators share a log, an earlier start would give a period with only some of the traffic.
        since = max((each.until for each in coordinators if each.requests), default=-math.inf)
        block_sizes = {size for each in dropped.values() for size in each.block_sizes}
        missing, lengths = sum(each.requests or 0 for each in coordinators), _RealLengths()

        def arrivals() -> Iterator[tuple[int, Arrival]]:
            nonlocal missing
            for record in kept_records(store, dropped):
                event = record.event
                if record.machine == "worker" and (size := event.get("endpoint", {}).get("block_tokens")):
                    block_sizes.add(size)
                elif record.machine == "request" and event[TAG_FIELD] == "Submitted" and record.verdict == APPLIED:
                    task = msgspec.convert(event["task"], Task)
                    if task.resumptions:
                        lengths.resumed(record, task)
                    elif record.time < since:
                        missing += 1
                    else:
                        lengths.submitted(record, task)
                        yield record.seq, _arrival(path, record, task)
                elif record.machine == "attempt" and "output_tokens" in event and record.verdict == APPLIED:
                    lengths.completed(record)

        trace = Trace.of_lines(arrivals(), 0)
        lengths.apply_to(trace)
    count = None if any(each.requests is None for each in coordinators) else missing
    loss = f"the log's retention has dropped {requests_text(count)}"
    if not len(trace):
        cause = f"{loss}, and it keeps none" if missing else "this log holds no requests: give the coordinator's"
        raise InputError(path, None, cause)
    warning = f"{loss}; the figures cover only what came after. A larger log_gb keeps more"
    return replace(
        trace,
        format="kvratchet-log",
        block_tokens=min(block_sizes, default=16),
        dropped_requests=count,
        warnings=[warning] * (count != 0),
    )


class _RealLengths:
    """Collects the lengths of answers that routers have reported, where a request has only an estimate."""

    def __init__(self) -> None:
        self._times = array("d")
        self._unfinished: dict[tuple[str, str], tuple[int, int]] = {}
        """By router and id, a request's position in the log, and the tokens before its latest continuation."""
        self._lengths: dict[int, int] = {}

    def submitted(self, record: StoredRecord, task: Task) -> None:
        if not task.assign:
            self._unfinished[record.event.get("router", ""), task.id] = len(self._times), 0
        self._times.append(record.time)

    def resumed(self, record: StoredRecord, task: Task) -> None:
        if (key := (record.event.get("router", ""), task.id)) in self._unfinished:
            self._unfinished[key] = self._unfinished[key][0], task.resumed_tokens

    def completed(self, record: StoredRecord) -> None:
        if request := self._unfinished.pop((record.event.get("sender", ""), record.key.rpartition("/")[0]), None):
            self._lengths[request[0]] = min(MAX_TOKENS, request[1] + record.event["output_tokens"])

    def apply_to(self, trace: Trace) -> None:
        """Put the lengths into the trace of the requests, which has been sorted by time."""
        rows = np.argsort(np.argsort(self._times, kind="stable"))
        trace.output_tokens[rows[list(self._lengths)]] = list(self._lengths.values())


def _arrival(path: File, submitted: StoredRecord, task: Task) -> Arrival:
    if max(task.prompt_tokens, task.output_tokens, task.image_tokens) > MAX_TOKENS:
        raise InputError(path, submitted.seq, f"request {task.id!r} has over {MAX_TOKENS:,} tokens")
    return Arrival(submitted.time, task.prompt_tokens, task.output_tokens, task.block_hashes, task.image_tokens)


def is_bench_result(row: dict[str, Any]) -> bool:
    """Return whether a JSON object is a result of `vllm bench serve`, detailed or not."""
    return "input_lens" in row or {"total_input_tokens", "completed"} <= row.keys()


def trace_of_bench_result(path: File, row: dict[str, Any]) -> Trace:
    """Return the measured run in a `vllm bench serve` result. A request's position counts as its line."""
    try:
        result = msgspec.convert(row, _BenchResult, strict=False)  # Not strict, so that 4.0 is read as 4.
        requests = list(zip(*msgspec.structs.astuple(result), strict=True))
    except msgspec.ValidationError as error:
        needs = "a result of vllm bench serve needs --save-detailed, and a version that saves start_times"
        raise InputError(path, None, f"{error}; {needs}" if "missing" in str(error) else str(error)) from None
    except ValueError:
        raise InputError(
            path, None, "its lists of start_times, lengths, ttfts, itls and errors differ in length"
        ) from None
    # A request that failed before it was sent has no start time, so it gets the earliest one.
    began_s = min((start for start in result.start_times if start), default=0)
    arrivals: list[Arrival] = []
    for start, prompt, output, ttft, gaps, error in requests:
        ttft_s = math.nan if error or not output else ttft
        arrivals.append(Arrival(start or began_s * bool(error), prompt, output, (), 0, ttft_s, ttft_s + sum(gaps)))
    return replace(Trace.of(arrivals, 16), format="vllm-bench")


class _AiperfMetadata(msgspec.Struct):
    request_start_ns: Annotated[float, msgspec.Meta(ge=0, le=1e19)]
    benchmark_phase: str = "profiling"


class _AiperfCount(msgspec.Struct):
    value: _Tokens


class _AiperfTime(msgspec.Struct):
    value: Annotated[float, msgspec.Meta(ge=0, le=1e12)]
    unit: Literal["ms"]


class _AiperfMetrics(msgspec.Struct):
    """The metrics of one request. One that failed has few or none, and one that was not streamed has no first token."""

    input_sequence_length: _AiperfCount | None = None
    error_isl: _AiperfCount | None = None
    output_sequence_length: _AiperfCount | None = None
    time_to_first_token: _AiperfTime | None = None
    request_latency: _AiperfTime | None = None


class _AiperfRecord(msgspec.Struct):
    metadata: _AiperfMetadata
    metrics: _AiperfMetrics
    error: Any = None


def is_aiperf_record(row: dict[str, Any]) -> bool:
    """Return whether a JSON object is a line of aiperf's `profile_export.jsonl`, or its summary."""
    metadata = row.get("metadata")
    return "aiperf_version" in row or (
        "metrics" in row and isinstance(metadata, dict) and "request_start_ns" in metadata
    )


def trace_of_aiperf_export(path: File, rows: Iterable[tuple[int, dict[str, Any]]]) -> Trace:
    """Return the measured run in aiperf's `profile_export.jsonl`. A warm-up request counts as not measured."""

    def arrivals() -> Iterator[tuple[int, Arrival]]:
        origin_ns = None
        for line, row in rows:
            if "aiperf_version" in row:
                raise InputError(path, None, "this is aiperf's summary: give the profile_export.jsonl beside it")
            try:
                record = msgspec.convert(row, _AiperfRecord, strict=False)
            except msgspec.ValidationError as error:
                raise InputError(path, line, f"not a record of aiperf: {error}") from None
            metrics, start_ns = record.metrics, record.metadata.request_start_ns
            counts = metrics.input_sequence_length or metrics.error_isl, metrics.output_sequence_length
            if not (record.error or all(counts)):
                raise InputError(path, line, "it has no input_sequence_length or no output_sequence_length")
            first, last = metrics.time_to_first_token, metrics.request_latency
            is_timed = not record.error and record.metadata.benchmark_phase != "warmup"
            times_s = (first.value / 1000, last.value / 1000) if first and last and is_timed else (math.nan, math.nan)
            prompt, output = (count.value if count else 0 for count in counts)
            origin_ns = start_ns if origin_ns is None else origin_ns
            yield line, Arrival((start_ns - origin_ns) / 1e9, prompt, output, (), 0, times_s[0], times_s[1])

    return replace(Trace.of_lines(arrivals(), 16), format="aiperf")
