"""`kvratchet fit`: fits the constants of the estimates to a table of measured runs."""

from argparse import Namespace
from pathlib import Path

import msgspec

from ..sim.planning.measured_runs import read_runs
from .output import print_json, print_table
from .planning import checking_input, import_plan_module, make_executor
from .result_files import CONSTANTS


def run(arguments: Namespace) -> int:
    with checking_input(arguments):
        fitting = import_plan_module("planning.fitting", "fit")
        runs = read_runs(arguments.runs, arguments.models or Path(arguments.runs).parent)
        with make_executor(arguments) as executor:
            fit = fitting.fit_and_test(runs, executor)
        CONSTANTS.write(arguments.out, msgspec.json.format(msgspec.json.encode(fit), indent=1).decode() + "\n")
    if arguments.json:
        print_json(msgspec.to_builtins(fit))
        return 0
    rows = [
        [kind, errors.runs, *(f"{error:.1%}" for error in (errors.tpot_median, errors.tpot_p90, errors.ttft_median))]
        for kind, errors in fit.errors.items()
    ]
    print_table(["error on unseen runs", "runs", "per token p50", "per token p90", "first token p50"], rows)
    if fit.unseen_model_error is not None:
        print(f"per token, for an unseen model: {fit.unseen_model_error:.1%}")
    return 0
