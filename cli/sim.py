"""`kvratchet sim`: replays a trace on a simulated cluster."""

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..sim.planning.cluster import Cluster, make_world
from ..sim.planning.direct_cluster import HAS_FAULTS
from ..sim.planning.paths import replay
from ..sim.planning.simulating import at_rate, with_policy
from ..sim.planning.summary import request_rows, summarise
from ..sim.planning.targets import ALL_LATENCIES
from ..sim.planning.timeline import Timeline
from .lookup import policy_or_name
from .output import counts_text, print_error, print_json, print_table
from .planning import (
    checking_input,
    import_plan_module,
    load_scenario,
    load_trace,
    parse_targets,
    print_if_generated,
    print_warnings,
)
from .result_files import REPORT, REQUESTS

_SHOWN_VIOLATIONS = 10


def run(arguments: Namespace) -> int:
    with checking_input(arguments), tempfile.TemporaryDirectory() as folder:
        report = arguments.report and import_plan_module("report", "--report")
        scenario, policy = with_policy(load_scenario(arguments), arguments.policy and policy_or_name(arguments.policy))
        targets, trace = parse_targets(arguments), at_rate(load_trace(arguments), arguments.rate, arguments.concurrency)
        log = arguments.log or (report and Path(folder, "run.db"))  # A report takes its stories from the log.
        timeline, concurrency = None, arguments.concurrency
        if log:
            world = make_world(scenario, trace, arguments.seed, log)
            cluster = Cluster(scenario, trace, world, policy=policy, concurrency=concurrency)
            timeline = report and Timeline(cluster)
            result = cluster.run(HAS_FAULTS if scenario.has_faults() else "a log or a report was asked for")
        else:
            result = replay(scenario, trace, policy, concurrency, arguments.seed, full=arguments.full)
        summary = summarise(result, targets)
        if arguments.requests:
            REQUESTS.write(arguments.requests, request_rows(result))
        if report:
            REPORT.write(arguments.report, report.run_page(result, summary, targets, timeline, log))
    print_warnings(summary["warnings"])
    for violation in result.violations[:_SHOWN_VIOLATIONS]:
        print_error(str(violation))
    if arguments.json:
        print_json(summary)
    else:
        print_if_generated(arguments)
        print_summary(summary, has_targets=bool(targets))
    return 1 if result.violations else 0


def print_summary(summary: dict[str, Any], *, has_targets: bool = False) -> None:
    print(counts_text({name: summary[name] for name in ("requests", "completed", "failed", "retries", "violations")}))
    if summary["failures"]:
        print(f"failures: {counts_text(summary['failures'])}")
    print_table(
        ["ms", *summary["ttft_ms"]], [[label, *summary[name].values()] for name, label in ALL_LATENCIES.items()]
    )
    print(f"{summary['output_tokens_per_gpu_s']:,.1f} output tokens a second for each GPU")
    if summary["preemptions"]:
        print(f"{summary['preemptions']:,} preemptions, for lack of KV blocks")
    if summary["prefix_hit_ratio"] is not None:
        print(f"prefix hit ratio {summary['prefix_hit_ratio']:.4f} ({summary['cached_tokens']:,} tokens)")
    if summary["cached_tokens"] > summary["cached_tokens_by_tier"]["device"]:
        print(f"by tier: {counts_text(summary['cached_tokens_by_tier'])}")
    if has_targets:
        verdict = "; ".join(miss["message"] for miss in summary["misses"]) or "every target is met"
        print(f"goodput {summary['goodput_per_s']:,.2f} requests a second; {verdict}")
    print(f"full path: {summary['why_full']}" if summary["why_full"] else "direct path")
    print(f"digest {summary['digest']}")
