"""`kvratchet trace`: describes a trace's lengths, arrival rate and prefix reuse."""

from argparse import Namespace
from typing import Any

from ..sim.traces.profile import profile
from ..sim.traces.retention import requests_text
from .output import print_json, print_table
from .planning import checking_input, load_trace, print_warnings

_BAR_WIDTH = 40


def run(arguments: Namespace) -> int:
    with checking_input(arguments):
        stats = profile(load_trace(arguments).faster(arguments.rate))
    print_warnings(stats["warnings"])
    if arguments.json:
        print_json(stats)
    else:
        _print_profile(stats)
    return 0


def _print_profile(stats: dict[str, Any]) -> None:
    loss = f", after {requests_text(stats['dropped_requests'])} that it has dropped" * (stats["dropped_requests"] != 0)
    print(f"{stats['format']}: {stats['requests']:,} requests in {stats['duration_s']:,.3f} s{loss}\n")
    lengths = [[side, stats[f"{side}_tokens"], *stats[f"{side}_length"].values()] for side in ("input", "output")]
    print_table(["tokens", "total", *stats["input_length"]], lengths)
    if periods := stats["rate_over_time"]:
        peak = max(period["requests_per_s"] for period in periods) or 1  # The rates are rounded, perhaps all to 0.
        print(f"\n{'from s':>12}  requests a second")
        for start_s, rate in (period.values() for period in periods):
            print(f"{start_s:12,.1f}  {rate:9,.3f} {'#' * round(_BAR_WIDTH * rate / peak)}")
    if stats["reusable_tokens"] is not None:
        print(f"\n{stats['reusable_tokens']:,} input tokens are reusable, in blocks of {stats['block_tokens']}")
        sizes = [[f"{size['tokens']:,}", f"{size['hit_ratio']:.4f}"] for size in stats["hit_ratio_by_cache_size"]]
        print_table(["one cache of tokens", "hit ratio"], sizes)
