from kvratchet.sim.conformance import TransportSuite


class TestUnix(TransportSuite):
    transport = "unix"
