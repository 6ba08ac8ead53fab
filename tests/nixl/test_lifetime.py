"""The NIXL transport's pools, connections and processes, from start to end."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import eventually, filled
from remote import Remote

from kvratchet.runtime import Node, QuarantineError, Status, Timeouts, TransferError
from kvratchet.sim.conformance.suite_base import SuiteBase, shared_random, shared_zeros
from kvratchet.transports import UnavailableError
from kvratchet.transports.nixl import peer, transport

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def move(p, here, d, there, id, sources=(0,), targets=(0,)):
    (sender := p.sender(id, here)).send(sources)
    d.receiver(id, there, targets, source=p.address).wait(30)
    sender.wait(30)


def test_a_node_can_write_to_itself():
    blocks = filled()
    with Node("n", transport="nixl") as node:
        move(node, pool := node.register("kv", blocks), node, pool, 1, [0], [1])
    assert np.array_equal(blocks[1], blocks[0])


def test_pools_may_overlap_and_one_may_be_added_while_others_are_written():
    source, target = filled(64, 2**20), np.zeros((64, 2**20), np.uint8)
    with Node("p", transport="nixl") as p, Node("d", transport="nixl") as d:
        for name, part in {"a": slice(1, 2), "b": slice(3, 4)}.items():
            d.register(name, target[part])
        here, there = p.register("kv", source), d.register("kv", target)
        for turn in range(5):
            p.sender(f"large {turn}", here).send(range(64))
            large = d.receiver(f"large {turn}", there, range(64), source=p.address)
            new = np.zeros((16, 32), np.uint8)
            move(p, p.register(str(turn), filled()), d, d.register(str(turn), new), turn, range(16), range(16))
            large.wait(30)
            assert np.array_equal(new, filled()) and np.array_equal(target, source)
            target[:] = 0


def test_an_idle_connection_is_closed_and_made_again(monkeypatch):
    monkeypatch.setattr(transport, "IDLE_S", 0.2)
    with Node("p", transport=(plugin := transport.NixlTransport())) as p, Node("d", transport="nixl") as d:
        here, there = p.register("kv", filled()), d.register("kv", target := np.zeros((16, 32), np.uint8))
        for id in range(2):
            move(p, here, d, there, id, [id], [id])
            eventually(lambda: not plugin._peers)
    assert np.array_equal(target[:2], filled()[:2])


def test_closed_nodes_leave_no_thread_and_no_descriptor():
    def use_and_count():
        with Node("p", transport="nixl") as p, Node("d", transport="nixl") as d:
            move(p, p.register("kv", filled()), d, d.register("kv", filled()), 1)
        time.sleep(0.2)
        return psutil.Process().num_threads(), psutil.Process().num_fds()

    first = use_and_count()
    assert np.less_equal([use_and_count() for _ in range(3)][-1], first).all()


def test_a_process_and_its_forked_child_exit_cleanly_with_a_node_open():
    program = """
import os, sys, numpy
from kvratchet.runtime import Node
node = Node("n", transport="nixl")
node.sender(1, pool := node.register("kv", numpy.zeros((2, 8)))).send([0])
node.receiver(1, pool, [1], source=node.address).wait()
if not os.fork():
    sys.exit(0)
assert os.wait()[1] == 0
node.sender(2, pool).send([0])
node.receiver(2, pool, [1], source=node.address).wait()
"""
    result = subprocess.run([sys.executable, "-W", "ignore", "-c", program], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_writer_to_a_frozen_receiver_keeps_its_blocks_and_can_still_close(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    p = Node("p", transport="nixl", timeouts=Timeouts(drain=0.2))
    here = p.register("kv", filled(128, 2**20))
    with Remote() as d:
        p.sender(0, here).send([0])
        room = p.sender(1, here)
        d(
            "node = Node('d', transport='nixl')",
            "pool = node.register('kv', np.zeros((128, 2**20), np.uint8))",
            f"node.receiver(0, pool, [0], source={p.address!r}).wait()",
            f"room = node.receiver(1, pool, range(128), source={p.address!r})",
            "None",
        )
        eventually(lambda: room.poll() is Status.WAITING_FOR_INPUT)
        os.kill(d.process.pid, signal.SIGSTOP)
        room.send(range(128))
        time.sleep(0.5)
        room.abort()
        time.sleep(0.5)
        assert not room.releasable
        with pytest.raises(QuarantineError):
            p.close(timeout=0)


def test_a_receiver_that_nixl_cannot_reach_fails_the_room_with_that_reason(monkeypatch):
    monkeypatch.setattr(peer, "_MAX_DENIALS", 3)
    monkeypatch.setattr(transport.Agent, "has_seen", lambda *_: False)
    with Node("p", transport="nixl") as p, Node("d", transport="nixl") as d:
        with pytest.raises(TransferError, match="NIXL cannot reach the receiver"):
            move(p, p.register("kv", filled()), d, d.register("kv", filled()), 1)
        eventually(lambda: not d.quarantined())


def test_an_old_nixl_is_refused(monkeypatch):
    monkeypatch.setattr("kvratchet.transports.nixl.agent.version", lambda _: "0.10.1")
    with pytest.raises(UnavailableError, match=r"NIXL 0\.10\.1 is too old"):
        Node("n", transport="nixl")


class TestSuccessor(SuiteBase):
    transport = "nixl"

    @pytest.mark.parametrize("probes", [True, False])
    def test_only_the_probe_keeps_bytes_from_a_process_that_took_the_receivers_port(self, monkeypatch, probes):
        """The writer stops after it has got the receiver's metadata, and goes on once the receiver is replaced."""
        source, target, step = shared_random(4, 4096), shared_zeros(4, 4096), shared_zeros(1)
        hear = peer.Peer.hear

        def hear_late(self, answer):
            step[0] = step[0] or 1
            eventually(lambda: step[0] == 2, 60)
            hear(self, answer)
            self._connection.is_proven |= not probes

        monkeypatch.setattr(peer.Peer, "hear", hear_late)
        monkeypatch.setenv("UCX_TLS", "tcp")
        Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")  # A closed connection would hold the port.
        p = self._start("p", source)
        monkeypatch.setenv("UCX_TCP_PORT_RANGE", str(16000 + probes))
        d = self._start("d", target)
        self._await_grant(p, d, "room", [3])
        p.send("room", {"kv": [3]})
        eventually(lambda: step[0])
        self._env.kill(d)
        self._start("d", target)
        step[0] = 2
        time.sleep(2)
        assert target.any() != probes
