"""`kvratchet report`: writes the simulator's HTML page for the logs of a live run."""

from argparse import Namespace

from .logs import open_logs, report_damage
from .planning import checking_input, import_plan_module, parse_targets, print_warnings
from .result_files import REPORT


def run(arguments: Namespace) -> int:
    with checking_input(arguments), open_logs(arguments.logs) as stores:
        page, damage, losses = import_plan_module("report", "report").live_page(stores, parse_targets(arguments))
        REPORT.write(arguments.out, page)
    print_warnings(losses)
    return report_damage(damage)
