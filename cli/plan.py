"""`kvratchet plan`: finds the cheapest deployment of a model that meets the latency targets."""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..sim.estimates.checkpoint import locate_config
from ..sim.estimates.gpus import gpu_name
from ..sim.planning.descriptions import deployment_text, plan_conclusions, table_columns
from .output import UsageError, print_error, print_json, print_table
from .planning import (
    checking_input,
    import_plan_module,
    load_trace,
    make_executor,
    parse_targets,
    print_if_generated,
    print_warnings,
    split_items,
)
from .result_files import REPORT, SCENARIO


def run(arguments: Namespace) -> int:
    with checking_input(arguments):
        search = import_plan_module("search", "plan")
        report = arguments.report and import_plan_module("report", "--report")
        if arguments.flags and arguments.engine == "trtllm":
            raise UsageError("--flags is for --engine vllm or sglang")
        choices = search.Choices(
            locate_config(arguments.model, Path()), _parse_prices(split_items(arguments.gpu)), arguments.max_gpus,
            arguments.engine, arguments.weights, arguments.kv, arguments.constants and Path(arguments.constants),
        )  # fmt: skip
        targets, trace = parse_targets(arguments), load_trace(arguments).faster(arguments.rate)
        with make_executor(arguments) as executor:
            result = search.plan(trace, choices, targets, executor, arguments.seed)
        if arguments.out and result["best"]:
            SCENARIO.write(arguments.out, result["best"]["scenario"])
        if report:
            REPORT.write(arguments.report, report.plan_page(result, trace))
    print_warnings(result["warnings"])
    if arguments.out and not result["best"]:
        print_error(f"{arguments.out} was not written, since nothing meets the targets")
    if result["violations"]:
        print_error(f"{result['violations']:,} invariants were broken")
    if arguments.json:
        print_json(result)
    else:
        print_if_generated(arguments)
        _print_plan(result, with_flags=arguments.flags)
    return 1 if result["violations"] else 0


def _parse_prices(items: list[str]) -> dict[str, float | None]:
    """Parse items such as `H200` or `H200=3.5`."""
    prices: dict[str, float | None] = {}
    for name, has_price, text in (item.partition("=") for item in items):
        try:
            price = float(text) if has_price else 1
        except ValueError:
            price = math.nan
        if not 1e-6 <= price <= 1e6:
            raise UsageError(f"--gpu takes a price from 0.000001 to 1,000,000, as in H200=3.5, not {text!r}")
        prices[gpu_name(name)] = price if has_price else None
    if len({"=" in item for item in items}) > 1:
        raise UsageError("--gpu takes a price for every kind of GPU, or for none")
    return prices


def _print_plan(result: dict[str, Any], *, with_flags: bool) -> None:
    shown = table_columns(result["targets"])
    if entries := result["frontier"] or [*filter(None, [result["closest"]])]:
        header = ["deployment", "GPUs", "cost", *(f"{name[:-3]} {s}" for name, s in shown), "tokens/GPU/s"]
        rows = [
            [deployment_text(entry), entry["gpus"], f"{entry['cost']:g}", *(entry[name][s] for name, s in shown),
             entry["output_tokens_per_gpu_s"]]
            for entry in entries
        ]  # fmt: skip
        print_table(header, rows)
        print()
    print(*plan_conclusions(result), sep="\n")
    for pool in result["best"]["pools"] if with_flags and result["best"] else ():
        print(f"{pool['role']}: {pool['flags']}")
