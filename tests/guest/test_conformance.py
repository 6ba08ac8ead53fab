"""The conformance suite on the transports that use RDMA, and tests of what is special to each."""

from pathlib import Path

import pytest

from kvratchet.runtime import Timeouts
from kvratchet.sim.conformance import TransportSuite
from kvratchet.sim.conformance.node_harness import NodeHarness
from kvratchet.sim.conformance.suite_base import shared_random, shared_zeros
from kvratchet.transports.rdma.verbs import QueuePair

COUNTERS = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters")
MAX_PACKET_BYTES = 4096


def traffic_counters():
    """Return the packets that the RDMA device has received, and the bytes that the loopback interface has."""
    loopback_bytes = int(Path("/sys/class/net/lo/statistics/rx_bytes").read_text())
    return int((COUNTERS / "rcvd_pkts").read_text()), loopback_bytes


def break_pair(agent, writer):
    """Break the receiver's queue pair for a writer, as a fence for another room would."""
    agent._node._rooms.transport._inbound._writers[writer].pair.fence()


class GuestSuite(TransportSuite):
    """The suite with sizes and timeouts that suit emulation."""

    big_bytes, many_blocks, patience_s = 24 * 2**20, 5000, 120

    def test_the_bytes_go_over_verbs_and_not_over_tcp(self):
        source, target = shared_random(64, 2**16), shared_zeros(64, 2**16)
        p, d = self._start("p", source), self._start("d", target)
        packets, tcp_bytes = traffic_counters()
        self._transfer(p, d, list(range(64)), list(range(64))[::-1])
        assert (target[::-1] == source).all()
        assert traffic_counters()[0] - packets >= source.nbytes // MAX_PACKET_BYTES
        assert traffic_counters()[1] - tcp_bytes < source.nbytes // 20


class TestRdma(GuestSuite):
    transport = "rdma"

    def test_a_write_that_is_cancelled_while_its_pair_is_broken_drains_without_another_fence(self, monkeypatch):
        monkeypatch.setattr(NodeHarness, "break_pair", break_pair, raising=False)
        source, target = shared_random(4, 4096), shared_zeros(4, 4096)
        p, d = self._start("p", source), self._start("d", target, Timeouts(suspect=3600, retire=3600, drain=3600))
        self._check_small_transfer(p, d, source, target)
        self._await_grant(p, d, "room", [3])
        d.break_pair(p.peer)
        p.send("room", {"kv": [3]})
        p.abort("room")
        self._await_release(d, "room")
        assert not target[3].any()

    def test_the_suite_fails_when_fencing_is_disabled(self, monkeypatch):
        monkeypatch.setattr(QueuePair, "fence", lambda _: None)
        with pytest.raises(AssertionError, match="were releasable"):
            self.test_nothing_lands_in_the_released_blocks_of_a_write_that_was_queued()


class TestMooncake(GuestSuite):
    transport = "mooncake"
    options = {"insecure": True}  # noqa: RUF012

    def test_a_successor_with_the_same_port_and_addresses_gets_no_bytes(self, monkeypatch):
        source, target = shared_random(4, 4096), shared_zeros(4, 4096)
        p = self._start("p", source)
        for bound, port in (("MIN", "16000"), ("MAX", "16001")):
            for spelling in ("RPC", "PRC"):
                monkeypatch.setenv(f"MC_{bound}_{spelling}_PORT", port)
        monkeypatch.setattr(NodeHarness, "segment", lambda agent: agent._node._rooms.transport._segment, raising=False)
        d = self._start("d", target)
        self._await_grant(p, d, "room", [3])
        segment = d.segment()
        for _ in range(20):
            self._env.kill(d)
            if (d := self._start("d", target)).segment() == segment:
                break
        p.send("room", {"kv": [3]})
        assert "whoever granted these blocks does not answer" in self._await_end(p, "room")
        assert d.segment() == segment and not target.any()


class TestNixl(GuestSuite):
    transport = "nixl"

    @pytest.fixture(autouse=True)
    def only_the_card(self, monkeypatch):
        monkeypatch.setenv("UCX_NET_DEVICES", "rxe0:1")
        monkeypatch.setenv("UCX_TLS", "^cma")
