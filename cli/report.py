"""`kvratchet report`: writes the simulator's HTML page for the logs of a live run."""

from argparse import Namespace
from pathlib import Path

from ..events.log.locations import is_url
from .logs import open_logs, report_damage
from .output import UsageError
from .planning import checking_input, import_plan_module, parse_targets, print_warnings


def run(arguments: Namespace) -> int:
    with checking_input(arguments), open_logs(arguments.logs) as stores:
        out = Path(arguments.out)
        if out.exists() and any(out.samefile(store.name) for store in stores if not is_url(store.name)):
            raise UsageError(f"{out}: it is one of the logs")
        page, damage, losses = import_plan_module("report", "report").live_page(stores, parse_targets(arguments))
        out.write_text(page, encoding="utf-8", errors="replace")
    print_warnings(losses)
    return report_damage(damage)
