"""`kvratchet fuzz`: runs random clusters under random faults, and reports violations and unreached edges."""

import logging
import multiprocessing
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import groupby

from ..sim.fuzz.runner import Outcome, all_edges, run_seed
from .output import UsageError, print_json, without_logging

_DETAILED_REPORTS = 3


def run(arguments: Namespace) -> int:
    bounds = re.fullmatch(r"(\d{1,15}):(\d{1,15})", arguments.seeds)
    if bounds is None or int(bounds[1]) >= int(bounds[2]):
        raise UsageError(f"--seeds takes FIRST:END, such as 0:300, not {arguments.seeds!r}")
    if not 1 <= arguments.jobs <= 1024:
        raise UsageError(f"--jobs takes 1 to 1024, not {arguments.jobs}")
    seeds = range(int(bounds[1]), int(bounds[2]))
    unreached, failed, violations = all_edges(), list[int](), 0
    for outcome in _run_seeds(seeds, arguments.jobs):
        unreached -= outcome.edges
        if outcome.violations:
            failed.append(outcome.case.seed)
            violations += len(outcome.violations)
            report = _failure_report(outcome, in_full=len(failed) <= _DETAILED_REPORTS)
            print(report, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    edges = [(machine, f"{before} -{event}-> {after}") for machine, before, event, after in sorted(unreached)]
    by_machine = {machine: [edge for _, edge in group] for machine, group in groupby(edges, lambda pair: pair[0])}
    if arguments.json:
        print_json({"seeds": len(seeds), "violations": violations, "failed_seeds": failed, "unreached": by_machine})
    else:
        if not failed:
            print(f"No seed reached these {len(edges)} of {len(all_edges())} edges:")
            for machine, edge in edges:
                print(f"  {machine:13} {edge}")
        print(f"{len(seeds):,} seeds, {violations:,} violations")
    return 1 if failed else 0


def _run_seeds(seeds: range, jobs: int) -> Iterator[Outcome]:
    if jobs == 1:
        with without_logging():
            yield from map(run_seed, seeds)
    else:
        processes = min(jobs, os.cpu_count() or 1)  # More would only take memory.
        with multiprocessing.get_context("spawn").Pool(processes, logging.disable) as pool:
            yield from pool.imap(run_seed, seeds, chunksize=10)


def _failure_report(outcome: Outcome, in_full: bool) -> str:
    """Return the command that repeats a seed, and its first violation. `in_full` adds the shrunk case and story."""
    case = outcome.case
    lines = [f"kvratchet fuzz --seeds {case.seed}:{case.seed + 1}", f"  {outcome.violations[0]}"]
    if in_full:
        items = [case.setup, *case.workload] if case.setup else case.workload
        lines += [f"  shrunk to fences={case.fences!r}, {case.plan}", *(f"  {item}" for item in items)]
        lines += ["", outcome.story, ""]
    return "\n".join(lines)
