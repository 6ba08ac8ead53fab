"""`kvratchet calibrate`: fits a scenario's timings to a measured run."""

from argparse import Namespace
from pathlib import Path

from ..sim.inputs import read_settings
from ..sim.planning.scenario_file import read_scenario
from ..sim.planning.targets import LATENCIES
from .output import UsageError, print_json, print_table
from .planning import checking_input, import_plan_module, load_trace, make_executor, print_warnings
from .result_files import SCENARIO


def run(arguments: Namespace) -> int:
    with checking_input(arguments):
        calibration = import_plan_module("planning.calibration", "calibrate")
        trace, scenario = load_trace(arguments), read_scenario(arguments.config)
        if not (scenario.union or scenario.prefill):
            raise UsageError(f"{arguments.config}: describe the run's workers in [union], or [prefill] and [decode]")
        text = read_settings(arguments.config)
        with make_executor(arguments) as executor:
            result = calibration.calibrate(trace, scenario, executor)
        text = calibration.with_timing(text, result["timings"], Path(arguments.config), Path(arguments.out))
        SCENARIO.write(arguments.out, text)
    print_warnings(result["warnings"])
    if arguments.json:
        print_json(result)
    else:
        for role, timing in result["timings"].items():
            print(f"{role}:", ", ".join(f"{term} = {ms:g}" for term, ms in timing.items()))
        rows = [[label, *result[name].values()] for name, label in LATENCIES.items()]
        rows = [[*row, None if error is None else f"{error:+.1%}"] for *row, error in rows]
        print_table([f"mean ms of {result['measured_requests']:,} requests", "measured", "simulated", "error"], rows)
    return 0
