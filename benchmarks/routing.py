"""The policies on the Mooncake conversation trace, with 4 + 4 workers.

    python benchmarks/routing.py

It tries kv-affinity's two weights on the trace's first half alone, and then measures the defaults on all of it.
Each default is the smallest weight whose mean time to first token on that half is within 0.5% of the best.
Last, it gives the prefill workers host and disk tiers.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from kvratchet.sim.planning import read_scenario, read_trace, simulate
from kvratchet.sim.planning.scenario import Cache, Routing

WEIGHTS = [0, 1, 2, 4, 8, 16]
TIERS = [*({"host_gb": size} for size in (250, 500, 1000, 4000)), {"host_gb": 500, "disk_gb": 4000}]
SCENARIO = read_scenario(Path(__file__).parents[1] / "examples/4p4d.toml")
WHOLE = read_trace(Path(os.environ["KVRATCHET_DATA"], "mooncake/conversation_trace.jsonl"))
MIDDLE = len(WHOLE) // 2
PARTS = {"first half": slice(MIDDLE), "second half": slice(MIDDLE, None), "whole": slice(None)}


def measure(part, routing, seed, sizes):
    trace = WHOLE.part(PARTS[part])
    scenario = replace(SCENARIO, routing=routing, cache=Cache(**sizes) if sizes else None)
    summary = simulate(trace, scenario, seed=seed)
    assert (summary["failed"], summary["violations"]) == (0, 0)
    busiest = max(count for name, count in summary["served_by"].items() if name.startswith("prefill"))
    weights = f"credit {routing.cache_credit:g}, contention {routing.contention:g}" * (routing.policy == "kv-affinity")
    return (
        f"{part:12} {routing.policy:12} {weights:25} seed {seed}  hit ratio {summary['prefix_hit_ratio']:.4f}"
        f"  TTFT mean {summary['ttft_ms']['mean']:.1f} ms, p99 {summary['ttft_ms']['p99']:.0f} ms"
        f"  busiest prefill worker {busiest / len(trace):.1%}"
        + (f"  {sizes}, host share {routing.host_share:g}" if sizes else "")
    )


def main():
    affinity = Routing(policy="kv-affinity")
    runs = [
        *(("first half", replace(affinity, cache_credit=weight, contention=0), 0) for weight in WEIGHTS),
        *(("first half", replace(affinity, contention=weight), 0) for weight in WEIGHTS[1:]),
        ("second half", affinity, 0),
        *(("whole", Routing(policy=policy), 0) for policy in ("round-robin", "least-load")),
        *(("whole", affinity, seed) for seed in range(4)),
    ]
    runs = [
        *((*run, {}) for run in runs),
        *(("whole", affinity, 0, sizes) for sizes in TIERS),
        ("whole", replace(affinity, host_share=0), 0, TIERS[1]),
    ]
    with ProcessPoolExecutor() as pool:
        for line in pool.map(measure, *zip(*runs, strict=True)):
            print(line, flush=True)
    print("targets on the whole trace: a hit ratio of 0.166 or more, and a mean TTFT of 572 ms or less")
    print("no cache can pass the trace's reusable share, which is 0.3734")


if __name__ == "__main__":
    main()
