"""Runs the conformance suite on the example transport, which must be installed."""

from kvratchet.sim.conformance import TransportSuite


class TestUnix(TransportSuite):
    transport = "unix"
