"""The Mooncake conversation trace on 4 + 4 workers, beside NVIDIA's aisimulate. Whole processes, interleaved.

KVRATCHET_DATA=path/to/data python benchmarks/simulator.py path/to/aisimulate
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
ROUNDS = 5
TARGETS = [
    ("kvratchet", "aisimulate", "seconds", "0.6 or less"),
    ("--full", "aisimulate", "seconds", "2.8 or less"),
    ("10x tokens", "kvratchet", "seconds", "about 1"),
    ("10x requests", "kvratchet", "seconds", "11 or less"),
    ("10x requests", "kvratchet", "mib", "2 or less"),
    ("128 + 128", "kvratchet", "seconds", "2 or less"),
]

Cost = namedtuple("Cost", "seconds mib")


def measure(*command):
    start = time.perf_counter()
    # An installed package has its bytecode, so a checkout may write its own.
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, f"{command} failed"
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def variations(trace, scenario, folder):
    rows, text = [json.loads(line) for line in trace.read_text().splitlines()], scenario.read_text()
    hour_ms, ids = rows[-1]["timestamp"], 1 + max(max(row["hash_ids"]) for row in rows)

    def written(name, lines):
        with open(folder / name, "w") as file:
            file.writelines(line + "\n" for line in lines)
        return folder / name

    def an_hour_later(row, hours):
        return row | {
            "timestamp": row["timestamp"] + hours * hour_ms,
            "hash_ids": [id + hours * ids for id in row["hash_ids"]],
        }

    longer = written("longer.jsonl", (json.dumps(row | {"output_length": 10 * row["output_length"]}) for row in rows))
    faster = written("faster.toml", [text.replace("step_ms = 20 }", "step_ms = 2 }")])
    ten_hours = written("ten.jsonl", (json.dumps(an_hour_later(row, hours)) for hours in range(10) for row in rows))
    wide = written("wide.toml", [text.replace("workers = 4", "workers = 128")])
    return {
        "10x tokens": (longer, "--config", faster),  # at a tenth of the time each: the same arrivals and completions
        "10x requests": (ten_hours, "--config", scenario),
        "128 + 128": (trace, "--config", wide, "--rate", "32"),
    }


def main(aisimulate):
    trace = Path(os.environ["KVRATCHET_DATA"], "mooncake/conversation_trace.jsonl").resolve()
    scenario = HERE.parent / "examples/4p4d.toml"
    ours = (sys.executable, "-m", "kvratchet.cli", "sim")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = folder / "aisimulate.yaml"
        config.write_text((HERE / "aisimulate-4p4d.yaml").read_text().replace("TRACE", json.dumps(str(trace))))
        commands = {
            "aisimulate": (aisimulate, "predict", "-c", config, "--output-dir", folder / "out", "--overwrite"),
            "kvratchet": (*ours, trace, "--config", scenario),
            "--full": (*ours, trace, "--config", scenario, "--full"),
            **{label: (*ours, *arguments) for label, arguments in variations(trace, scenario, folder).items()},
        }
        rounds = [{label: measure(*command) for label, command in commands.items()} for _ in range(ROUNDS)]
    for label in commands:
        seconds, mib = map(median, zip(*(each[label] for each in rounds), strict=True))
        print(f"{label:14} {seconds:6.1f} s {mib:5.0f} MiB")
    for label, base, figure, target in TARGETS:
        ratio = median(getattr(each[label], figure) / getattr(each[base], figure) for each in rounds)
        print(f"{figure:7} of {label:12} over {base:10} {ratio:6.2f}  (target: {target})")


if __name__ == "__main__":
    if len(sys.argv) != 2 or "KVRATCHET_DATA" not in os.environ:
        sys.exit(__doc__)
    main(sys.argv[1])
