"""The simulator against two measured runs of vLLM: on an estimate, and calibrated on the first half of each.

KVRATCHET_DATA=path/to/data python benchmarks/accuracy.py
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

MODELS = Path(__file__).resolve().parents[1] / "examples/models"
RUNS = {
    "RTX4090_Llama-3.1-8B": ("llama-3.1-8b.json", 'gpu = "RTX-4090"\nblocks = 2588\nmax_sequences = 256'),
    # Its number of blocks was not recorded, so the estimate's is used.
    "RTXPRO6000_Qwen3-32B": ("qwen3-32b.json", 'gpu = "RTX-PRO-6000"\ngpus = 2\nmax_sequences = 128'),
}
SCENARIO = "[model]\nblock_tokens = 16\nconfig = '{}'\n[union]\nworkers = 1\nmax_batch_tokens = 2048\n{}\n"
SEEN = 150


def kvratchet(*arguments):
    subprocess.run([sys.executable, "-m", "kvratchet.cli", *arguments], check=True, capture_output=True)


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def errors(run, scenario, first):
    """Of the mean of each latency, over the requests from `first` on."""
    requests = scenario.with_suffix(".jsonl")
    kvratchet("sim", run, "--config", scenario, "--requests", requests)
    real = [
        {
            "ttft_ms": 1000 * (row["first_token_ts"] - row["queued_ts"]),
            "tpot_ms": 1000 * (row["last_token_ts"] - row["first_token_ts"]) / (row["output_toks"] - 1),
            "e2e_ms": 1000 * (row["last_token_ts"] - row["queued_ts"]),
        }
        for row in rows_of(run)[first:]
    ]
    ours = rows_of(requests)[first:]
    return {name: mean(row[name] for row in ours) / mean(row[name] for row in real) - 1 for name in real[0]}


def measure(name, data, folder):
    """The errors of the estimate on all requests, and of the calibrated timings on those that it did not see."""
    run, (config, pool) = data / "vllm-runs" / name / "requests.jsonl", RUNS[name]
    estimate, calibrated, seen = folder / "estimate.toml", folder / "calibrated.toml", folder / "seen.jsonl"
    estimate.write_text(SCENARIO.format(MODELS / config, pool))
    hidden = {"first_token_ts": None, "last_token_ts": None}
    seen.write_text("\n".join(json.dumps(row if at < SEEN else row | hidden) for at, row in enumerate(rows_of(run))))
    kvratchet("calibrate", seen, "--config", estimate, "--out", calibrated)
    return {"estimate": errors(run, estimate, 0), "calibrated": errors(run, calibrated, SEEN)}


def main():
    for name in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            for method, found in measure(name, Path(os.environ["KVRATCHET_DATA"]), Path(folder)).items():
                print(f"{name:22} {method:11}", *(f"{latency} {error:+7.1%}" for latency, error in found.items()))
    print("targets, calibrated: ttft_ms within 5%, the others within 3%")


if __name__ == "__main__":
    main()
