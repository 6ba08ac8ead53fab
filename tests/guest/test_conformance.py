from pathlib import Path

import pytest

from kvratchet.sim.conformance import TransportSuite
from kvratchet.sim.conformance.rig import blank, filled
from kvratchet.transports.rdma.verbs import QueuePair

COUNTERS = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters")
MAX_PACKET_BYTES = 4096


def counts():
    loopback_bytes = int(Path("/sys/class/net/lo/statistics/rx_bytes").read_text())
    return int((COUNTERS / "rcvd_pkts").read_text()), loopback_bytes


class Emulated(TransportSuite):
    big_bytes, many_blocks, patience_s = 24 * 2**20, 5000, 120

    def test_the_bytes_go_over_verbs_and_not_over_tcp(self):
        source, target = filled(64, 2**16), blank(64, 2**16)
        p, d = self._start("p", source), self._start("d", target)
        packets, tcp_bytes = counts()
        self._move(p, d, list(range(64)), list(range(64))[::-1])
        assert (target[::-1] == source).all()
        assert counts()[0] - packets >= source.nbytes // MAX_PACKET_BYTES
        assert counts()[1] - tcp_bytes < source.nbytes // 20


class TestRdma(Emulated):
    transport = "rdma"

    def test_without_its_fence_it_would_fail(self, monkeypatch):
        monkeypatch.setattr(QueuePair, "fence", lambda _: None)
        with pytest.raises(AssertionError, match="were releasable"):
            self.test_nothing_lands_in_the_released_blocks_of_a_write_that_was_queued()


class TestMooncake(Emulated):
    transport = "mooncake"
    options = {"insecure": True}  # noqa: RUF012
