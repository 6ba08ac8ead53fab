"""The conformance suite passes correct transports and fails faulty ones. tests/guest runs it on RDMA and Mooncake."""

import os
import shutil
import socket
import subprocess
import sys
import time

import pytest
from helpers import ROOT
from kvratchet_unix import UnixTransport
from msgspec.structs import replace

from kvratchet.sim.conformance import TransportSuite
from kvratchet.transports import pack_write

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class TestTcp(TransportSuite):
    transport = "tcp"


class TestSim(TransportSuite):
    transport = "sim"
    big_bytes, many_blocks = 2**20, 3000


class TestSimOneSided(TestSim):
    options = {"fences": False}  # noqa: RUF012


class TestSimFencingPeers(TestSim):
    options = {"fences": "peer"}  # noqa: RUF012


@pytest.mark.slow
def test_the_example_plugin_installs_is_found_by_name_and_passes(tmp_path):
    package = shutil.copytree(ROOT / "examples/unix_transport", tmp_path / "package")
    install = ["pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", "site"]
    subprocess.run([sys.executable, "-m", *install, package], cwd=tmp_path, check=True)
    shutil.copy(package / "test_unix.py", tmp_path)
    for command, expected in (
        (["kvratchet.cli", "doctor", "unix"], "unix  works"),
        (["pytest", "test_unix.py"], "passed"),
    ):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        result = subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0 and expected in result.stdout, result.stdout


class ReportsSentAsLanded(UnixTransport):
    """Reports a write as landed without waiting for the receiver's answer."""

    def _send(self, address, token, packed):
        if self._tokens.setdefault(0, packed) is packed:  # Only the first write waits for its answer.
            return super()._send(address, token, packed)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            connection.sendall(token + packed)
        return "landed"


class OnlyClaimsToFence(UnixTransport):
    """Reports a grant as fenced, but leaves it open."""

    def revoke(self, ticket):
        self._listener.fenced(ticket)


class OnlyClaimsToFencePeers(UnixTransport):
    """Reports that it has cut writers off, but lets them write."""

    fences = "peer"

    def revoke(self, ticket):
        pass

    def fence(self, ticket, writers):
        self._listener.fenced(ticket)


class OnlyClaimsToDrain(UnixTransport):
    """Reports a cancelled write as stopped while its bytes are still landing."""

    fences = False

    def revoke(self, ticket):
        pass

    def write(self, order):
        super().write(order)
        self.latest = order

    def cancel(self, ticket):
        self._listener.failed(self.latest, "cancelled", in_doubt=False)

    def _land(self, token, packed):
        [(memory, blocks)] = self._grants[token]
        for block in blocks:  # Land slowly, so that the cancellation comes first.
            memory.rows[0][block] = 1
            time.sleep(0)
        return "landed"


class StaysOpen(OnlyClaimsToFence):
    """Keeps accepting writes after `close`."""

    def close(self):
        pass


class BlocksItsNode(UnixTransport):
    """Writes on the caller's thread, which holds the node's lock."""

    def write(self, order):
        self._write(order)


class IgnoresBounds(UnixTransport):
    """Grants one block more than it was asked to."""

    def grant(self, ticket, targets):
        return super().grant(ticket, [(memory, [*blocks, blocks[-1] + 1]) for memory, blocks in targets])


class CutsLongWritesShort(UnixTransport):
    """Sends only the first 2,048 blocks of a write, and reports all as landed."""

    def _write(self, order):
        packed = pack_write(replace(order, blocks=order.blocks[:2048]))
        self._send(order.grant[:16], order.grant[16:], packed)
        self._listener.landed(order)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "test", "message"),
    [
        (ReportsSentAsLanded, "completion_means_landed_and_not_sent", "before its bytes had landed"),
        (OnlyClaimsToFence, "nothing_lands_in_the_released_blocks_of_a_write_that_was_under_way", "were releasable"),
        (OnlyClaimsToFencePeers, "nothing_lands_in_the_released_blocks_of_a_write_that_was_queued", "were releasable"),
        (OnlyClaimsToDrain, "a_cancelled_write_has_stopped_once_its_blocks_are_releasable", "were releasable"),
        (StaysOpen, "nothing_lands_after_a_close_that_vouches_for_its_blocks", "after the node had closed"),
        (BlocksItsNode, "a_clogged_peer_delays_no_call_and_no_other_peer", "send has blocked"),
        (IgnoresBounds, "a_write_outside_its_grant_fails", "did not fit its grant"),
        (CutsLongWritesShort, "a_huge_batch_lands", "the bytes are wrong"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_suite_fails_a_plugin_that_breaks_the_contract(plugin, test, message):
    suite = TransportSuite()
    suite.transport, suite.patience_s = plugin, 5 if plugin is BlocksItsNode else 30
    suite.setup_method()
    try:
        with pytest.raises(AssertionError, match=message):
            getattr(suite, f"test_{test}")()
    finally:
        suite.teardown_method()
