"""Engines whose ranks are real processes, which agree over gloo."""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT, free_address, kvratchet

from kvratchet.transports import REVOKED


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [((2, 1), (1, 1)), ((1, 1), (2, 1)), ((2, 2), (2, 1))],
    ids=["2 to 1", "1 to 2", "two stages"],
)
@pytest.mark.slow
def test_real_ranks_reshard_and_agree_over_gloo(prefill, decode, tmp_path):
    addresses = {"p": free_address(), "d": free_address()}

    def start(name, rank, shape):
        source = [addresses["p"]] if name == "d" else []
        arguments = [ROOT / "tests/support/rank_process.py", name, rank, *shape, tmp_path, addresses[name], *source]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        return subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, env=environment)

    groups = [[start(name, rank, shape) for rank in range(shape[0])] for name, shape in (("p", prefill), ("d", decode))]
    try:
        for group in groups:
            first, *others = (json.loads(process.communicate(timeout=90)[0].splitlines()[-1]) for process in group)
            # The sender may hear that a write was refused before it hears why.
            aborted = (f"aborted: {why}" for why in ("the client left", REVOKED))
            assert first["outcomes"] in [["SUCCESS", outcome] + ["SUCCESS"] * 38 for outcome in aborted]
            assert all(other == first for other in others)
    finally:
        for process in (*groups[0], *groups[1]):
            process.kill()
            process.wait()
    assert kvratchet("replay", tmp_path / "all.db").returncode == 0
