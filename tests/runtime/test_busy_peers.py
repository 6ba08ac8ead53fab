"""A real process holds its GIL, or is silent for a reason that must not be mistaken for that."""

import signal
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import eventually
from remote import Remote

from kvratchet.runtime import Node, Status, Timeouts

TIMES = {"heartbeat": 0.1, "suspect": 0.8, "retire": 30}


@contextmanager
def open_room(secret=None, **times):
    """Yield a sender's process, and a receiver in this process that has had the first of two chunks."""
    with Remote() as p, Node("d", secret=secret, timeouts=Timeouts(**TIMES, **times)) as d:
        source = p(
            f"import ctypes; node = Node('p', secret={secret!r}, timeouts=Timeouts(**{TIMES}))",
            "(room := node.sender(1, node.register('kv', np.ones((2, 8))))).send([0], last=False)",
            "node.address",
        )
        room = d.receiver(1, d.register("kv", memory := np.zeros((2, 8))), [0, 1], source=source)
        eventually(lambda: memory[0, -1])
        yield p, d, room


def hold_gil(p, seconds):
    """Make the process hold its GIL, through a `PyDLL` call, and return without waiting for that to end."""
    p(f"threading.Timer(0.05, ctypes.PyDLL(None).sleep, [{seconds}]).start()", "None")


@pytest.mark.parametrize("secret", [None, "s"])
def test_a_room_outlasts_a_call_that_holds_the_gil(secret):
    with open_room(secret) as (p, d, room):
        p("ctypes.PyDLL(None).sleep(2)", "room.send([1])", "None")
        room.wait(10)
        assert room.poll() is Status.SUCCESS and not d.dropped() and not p("node.dropped()")


def test_a_process_that_never_lets_go_is_suspect_after_busy():
    with open_room(busy=1.5) as (p, _, room):
        hold_gil(p, 100)
        assert eventually(lambda: room.failure).message == "p has been silent for 1.5 s"


def test_a_stopped_process_gets_no_more_time_and_counts_no_probe_when_it_wakes():
    with open_room() as (p, _, room):
        p.process.send_signal(signal.SIGSTOP)
        assert eventually(lambda: room.failure).message == "p has been silent for 0.8 s"
        p.process.send_signal(signal.SIGCONT)
        eventually(lambda: p("room.failure is not None"))
        assert "a control connection failed its handshake" not in p("node.dropped()")


def test_a_node_that_runs_but_whose_messages_are_lost_gets_no_more_time():
    with open_room() as (p, _, room):
        p("node._host.driver.send = lambda *_, **__: None", "None")
        assert eventually(lambda: room.failure).message == "p has been silent for 0.8 s"
        assert "a control connection failed its handshake" not in p("node.dropped()")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_busy_process_that_is_then_killed_or_stopped_is_suspect_without_waiting_for_busy(fault):
    with open_room() as (p, d, room):
        hold_gil(p, 100)
        eventually(lambda: d._host.liveness._suspect_at)
        p.process.send_signal(fault)
        assert eventually(lambda: room.failure).code == "peer_silent"
