"""Work grows no faster than the job. The benchmark's workloads run here small, with lines counted in place of time."""

import runpy
import sys
import threading

import pytest
from helpers import ROOT

WORKLOADS = runpy.run_path(str(ROOT / "benchmarks/scaling.py"))


def lines_run(workload, count):
    """Return how many lines of the library the workload runs, on all threads."""
    lines, is_counting = 0, False

    def count_line(*_):
        nonlocal lines
        lines += is_counting
        return count_line

    def trace(frame, *_):
        return count_line if frame.f_globals.get("__name__", "").startswith("kvratchet") else None

    threading.settrace(trace)
    try:
        next(steps := workload(count))
        is_counting = True
        sys.settrace(trace)
        next(steps)
    finally:
        is_counting = False
        sys.settrace(None)
        threading.settrace(None)
    next(steps, None)
    return lines


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("fail_rooms_of_a_frozen_peer", 60),
        ("close_a_pool_with_rooms", 60),
        ("send_chunks", 80),
        ("wait_for_an_allocator", 30),
        ("wait_for_a_cache", 30),
        ("wait_with_a_cached_prefix", 30),
    ],
)
def test_ten_times_the_work_runs_at_most_twelve_times_the_lines(name, count):
    assert lines_run(WORKLOADS[name], 10 * count) <= 12 * lines_run(WORKLOADS[name], count)
