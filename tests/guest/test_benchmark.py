"""Runs the two-host benchmark between two processes in the guest. Speeds under emulation mean nothing."""

import os
import subprocess
import sys


def test_the_two_host_benchmark_runs_and_checks_its_bytes():
    command = [sys.executable, "benchmarks/two_hosts.py", "10.7.0.1", "--transports", "tcp", "rdma", "mooncake"]
    command += ["--mib", "2", "--block-kib", "32", "256", "--rounds", "1", "--insecure"]
    env = os.environ | {"KVRATCHET_SECRET": "of this test"}
    with subprocess.Popen(command, env=env) as sender:
        try:
            report = subprocess.check_output([*command, "--source", "10.7.0.1"], env=env, text=True, timeout=300)
            assert sender.wait(60) == 0
        finally:
            sender.kill()
    rows = [line.split()[:3] for line in report.splitlines()]
    assert rows == [[kib, "KiB", name] for kib in ("32", "256") for name in ("tcp", "rdma", "mooncake")]
