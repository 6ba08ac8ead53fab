import json
import logging
import os
from argparse import Namespace
from typing import Any

from ..sim.cluster import Cluster, make_world
from ..sim.generator import generate_conversations
from ..sim.inputs import InputError
from ..sim.scenario import Scenario, read_scenario
from ..sim.scheduler import StalledError
from ..sim.summary import request_rows, summarise
from ..sim.trace import read_mooncake
from .naming import find_policy
from .output import UsageError, complain, counts, print_json

_SHOWN_VIOLATIONS = 10


def run(arguments: Namespace) -> int:
    files = [os.path.realpath(f) for f in (arguments.trace, arguments.config, arguments.log, arguments.requests) if f]
    if len(set(files)) < len(files):
        raise UsageError("the trace, --config, --log and --requests must be different files")
    policy = find_policy(arguments.policy) if arguments.policy else None
    logging.disable()  # nodes would report each simulated failure of their logs
    try:
        scenario = read_scenario(arguments.config) if arguments.config else Scenario()
        trace = read_mooncake(arguments.trace) if arguments.trace else generate_conversations(arguments.seed)
        if arguments.requests:
            open(arguments.requests, "a").close()  # so that a bad path costs neither a run nor the last one's log
        result = Cluster(scenario, trace, make_world(scenario, trace, arguments.seed, arguments.log), policy).run()
        if arguments.requests:
            with open(arguments.requests, "w", encoding="utf-8") as requests:
                requests.writelines(json.dumps(row) + "\n" for row in request_rows(result, trace))
    except StalledError as error:
        complain(str(error))
        return 1
    except InputError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"{error.filename or arguments.requests}: {error.strerror}") from None
    summary = summarise(result, scenario, trace)
    for warning in summary["warnings"]:
        complain(f"warning: {warning}")
    for violation in result.violations[:_SHOWN_VIOLATIONS]:
        complain(str(violation))
    if arguments.json:
        print_json(summary)
    else:
        print_summary(summary)
    return 1 if result.violations else 0


def print_summary(summary: dict[str, Any]) -> None:
    print(counts({name: summary[name] for name in ("requests", "completed", "failed", "retries", "violations")}))
    if summary["failures"]:
        print(f"failures: {counts(summary['failures'])}")
    print(f"{'ms':12}" + "".join(f"{name:>11}" for name in summary["ttft_ms"]))
    for label, name in (("first token", "ttft_ms"), ("per token", "tpot_ms"), ("end to end", "e2e_ms")):
        cells = ("-" if figure is None else f"{figure:,.1f}" for figure in summary[name].values())
        print(f"{label:12}" + "".join(f"{cell:>11}" for cell in cells))
    if summary["prefix_hit_ratio"] is not None:
        print(f"prefix hit ratio {summary['prefix_hit_ratio']:.4f} ({summary['cached_tokens']:,} tokens)")
    if summary["cached_tokens"] > summary["cached_tokens_by_tier"]["device"]:
        print(f"by tier: {counts(summary['cached_tokens_by_tier'])}")
    print(f"digest {summary['digest']}")
