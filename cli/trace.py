from argparse import Namespace
from typing import Any

from ..sim.traces.profile import profile
from ..sim.traces.retention import requests_text
from .output import print_json, print_table
from .planning import checking_input, trace_of, warn

_BAR_WIDTH = 40


def run(arguments: Namespace) -> int:
    with checking_input(arguments):
        found = profile(trace_of(arguments).faster(arguments.rate))
    warn(found["warnings"])
    if arguments.json:
        print_json(found)
    else:
        _print(found)
    return 0


def _print(found: dict[str, Any]) -> None:
    loss = f", after {requests_text(found['dropped_requests'])} that it has dropped" * (found["dropped_requests"] != 0)
    print(f"{found['format']}: {found['requests']:,} requests in {found['duration_s']:,.3f} s{loss}\n")
    lengths = [[side, found[f"{side}_tokens"], *found[f"{side}_length"].values()] for side in ("input", "output")]
    print_table(["tokens", "total", *found["input_length"]], lengths)
    if periods := found["rate_over_time"]:
        peak = max(period["requests_per_s"] for period in periods) or 1  # The rates are rounded, perhaps all to 0.
        print(f"\n{'from s':>12}  requests a second")
        for start_s, rate in (period.values() for period in periods):
            print(f"{start_s:12,.1f}  {rate:9,.3f} {'#' * round(_BAR_WIDTH * rate / peak)}")
    if found["reusable_tokens"] is not None:
        print(f"\n{found['reusable_tokens']:,} input tokens are reusable, in blocks of {found['block_tokens']}")
        sizes = [[f"{size['tokens']:,}", f"{size['hit_ratio']:.4f}"] for size in found["hit_ratio_by_cache_size"]]
        print_table(["one cache of tokens", "hit ratio"], sizes)
