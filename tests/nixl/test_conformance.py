"""The conformance suite on NIXL: with its defaults, which write straight into the other process, and over TCP."""

import pytest

from kvratchet.sim.conformance import TransportSuite

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class TestWithinAHost(TransportSuite):
    transport = "nixl"


class TestOverTcp(TestWithinAHost):
    @pytest.fixture(autouse=True)
    def only_tcp(self, monkeypatch):
        monkeypatch.setenv("UCX_TLS", "tcp")
