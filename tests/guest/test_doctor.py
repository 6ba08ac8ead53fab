"""`kvratchet doctor` between two processes in the guest. Speeds under emulation mean nothing."""

import json
import multiprocessing
import sys

import pytest

from kvratchet.cli import main


def doctor(output, *flags):
    with output.open("w") as sys.stdout:
        sys.exit(main(["doctor", "--json", "--insecure", "--mib", "1", *flags]))


@pytest.mark.parametrize("transport", ["tcp", "rdma", "nixl", "mooncake"])
def test_it_names_the_card_that_carried_the_bytes(transport, tmp_path, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "^cma")  # Otherwise NIXL would go round the card.
    source, fork = "tcp://10.7.0.1:7100", multiprocessing.get_context("fork")
    sides = {"sent": ["--listen", source], "received": ["--listen", "tcp://10.7.0.1:0", "--source", source]}
    processes = [fork.Process(target=doctor, args=(tmp_path / side, transport, *own)) for side, own in sides.items()]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(300)
        found = json.loads((tmp_path / "received").read_text())["transports"][transport]
        assert [process.exitcode for process in processes] == [0, 0], found
    finally:
        for process in processes:
            process.kill()
    assert found["carried_by"] == ["IP on lo" if transport == "tcp" else "RDMA on rxe0:1"]
