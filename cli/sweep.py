"""`kvratchet sweep`: finds the smallest cluster that meets the latency targets."""

import re
from argparse import Namespace
from typing import Any

from ..fsm.serving.worker_protocol import ROLES
from ..sim.planning.descriptions import sweep_conclusions, table_columns, workers_text
from ..sim.planning.scenario import MAX_WORKERS
from ..sim.planning.sweeping import sweep
from .lookup import policy_or_name
from .output import UsageError, print_error, print_json, print_table
from .planning import (
    checking_input,
    import_plan_module,
    load_scenario,
    load_trace,
    make_executor,
    parse_targets,
    print_if_generated,
    print_warnings,
    split_items,
)
from .result_files import REPORT


def run(arguments: Namespace) -> int:
    with checking_input(arguments):
        report = arguments.report and import_plan_module("report", "--report")
        trace, scenario = load_trace(arguments), load_scenario(arguments)
        with make_executor(arguments) as executor:
            result = sweep(
                trace,
                scenario,
                targets=parse_targets(arguments),
                workers={
                    role: _parse_counts(role, given)
                    for role in ROLES
                    if (given := split_items(getattr(arguments, role)))
                },
                policies=map(policy_or_name, split_items(arguments.policy)),
                rates=list(map(_parse_rate, split_items(arguments.rate))) or [1.0],
                one_down=arguments.one_down,
                concurrency=arguments.concurrency,
                seed=arguments.seed,
                executor=executor,
            )
        if report:
            REPORT.write(arguments.report, report.sweep_page(result, trace, scenario))
    print_warnings(result["warnings"])
    if result["violations"]:
        print_error(f"{result['violations']:,} invariants were broken; kvratchet sim on such a cluster tells which")
    if arguments.json:
        print_json(result)
    else:
        print_if_generated(arguments)
        _print_sweep(result)
    return 1 if result["violations"] else 0


def _parse_counts(role: str, given: list[str]) -> list[int]:
    """Expand items such as `1-4` and `8` into a sorted list of worker counts."""
    spans = [re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", item) for item in given]
    if not all(span and int(span[1]) <= int(span[2] or span[1]) for span in spans):
        raise UsageError(f"--{role} takes counts of workers, as in 1-4 or 2,4,8, not {','.join(given)!r}")
    ranges = {range(int(span[1]), int(span[2] or span[1]) + 1) for span in spans if span}
    if any(counts[-1] > MAX_WORKERS for counts in ranges):
        raise UsageError(f"--{role}: a pool has 0 to {MAX_WORKERS:,} workers")
    return sorted(set[int]().union(*ranges))


def _parse_rate(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UsageError(f"--rate takes multipliers, as in 1,1.5,2, not {text!r}") from None


def _print_sweep(result: dict[str, Any]) -> None:
    shown = table_columns(result["targets"])
    header = ["workers", "policy", "rate", "cost", "goodput/s", *(f"{n[:-3]} {s}" for n, s in shown), "failed"]
    rows = [
        [
            workers_text(row), row["policy"], f"{row['rate']:g}", f"{row['cost']:g}", f"{row['goodput_per_s']:,.2f}",
            *(row[name][statistic] for name, statistic in shown), row["failed"],
        ]
        for row in result["clusters"]
    ]  # fmt: skip
    notes = [
        row["misses"][0]["message"] if row["misses"] else "meets" * bool(result["targets"])
        for row in result["clusters"]
    ]
    print_table(header, rows, notes)
    print("", *sweep_conclusions(result), sep="\n")
    if not result["targets"]:
        print("To have the smallest cluster named, give a target, such as --ttft-ms p99=500.")
