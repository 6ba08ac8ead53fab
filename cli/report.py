from argparse import Namespace
from pathlib import Path

from ..events.log.locations import is_url
from .logs import opened, status_after
from .output import UsageError
from .planning import checking_input, from_the_extra, targets_of, warn


def run(arguments: Namespace) -> int:
    with checking_input(arguments), opened(arguments.logs) as stores:
        out = Path(arguments.out)
        if out.exists() and any(out.samefile(store.name) for store in stores if not is_url(store.name)):
            raise UsageError(f"{out}: it is one of the logs")
        page, damage, losses = from_the_extra("report", "report").live_page(stores, targets_of(arguments))
        out.write_text(page, encoding="utf-8", errors="replace")
    warn(losses)
    return status_after(damage)
