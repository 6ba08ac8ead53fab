"""The Mooncake conversation trace on 4 + 4 workers, beside NVIDIA's aisimulate. Whole processes, interleaved.

KVRATCHET_DATA=path/to/data python benchmarks/simulator.py path/to/aisimulate
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
ROUNDS = 5


def measure(*command):
    """Seconds and peak MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, f"{command} failed"
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def with_tenfold_outputs(trace, scenario, folder):
    """Ten times the tokens at a tenth of the time each: the same arrivals and completions."""
    rows = [json.loads(line) for line in trace.read_text().splitlines()]
    longer = [json.dumps(row | {"output_length": 10 * row["output_length"]}) for row in rows]
    (folder / "longer.jsonl").write_text("\n".join(longer))
    (folder / "faster.toml").write_text(scenario.read_text().replace("step_ms = 20 }", "step_ms = 2 }"))
    return folder / "longer.jsonl", "--config", folder / "faster.toml"


def main(aisimulate):
    trace = Path(os.environ["KVRATCHET_DATA"], "mooncake/conversation_trace.jsonl").resolve()
    scenario = HERE.parent / "examples/4p4d.toml"
    ours = (sys.executable, "-m", "kvratchet.cli", "sim")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = folder / "aisimulate.yaml"
        config.write_text((HERE / "aisimulate-4p4d.yaml").read_text().replace("TRACE", json.dumps(str(trace))))
        commands = {
            "kvratchet": (*ours, trace, "--config", scenario),
            "aisimulate": (
                aisimulate,
                "predict",
                "-c",
                config,
                "--output-dir",
                folder / "out",
                "--overwrite",
            ),
            "kvratchet, 10x tokens": (*ours, *with_tenfold_outputs(trace, scenario, folder)),
        }
        rounds = [[measure(*command) for command in commands.values()] for _ in range(ROUNDS)]
    for label, runs in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{label:22} {median(s for s, _ in runs):6.1f} s {max(mib for _, mib in runs):5.0f} MiB")
    print(f"our time over aisimulate's    {median(r[0][0] / r[1][0] for r in rounds):5.2f}  (target: 1 or less)")
    print(f"with 10x tokens over without  {median(r[2][0] / r[0][0] for r in rounds):5.2f}  (target: about 1)")


if __name__ == "__main__":
    if len(sys.argv) != 2 or "KVRATCHET_DATA" not in os.environ:
        sys.exit(__doc__)
    main(sys.argv[1])
