"""Closing a live node, also under Ctrl-C, after the main thread has returned, and around forks."""

import gc
import itertools
import subprocess
import sys
import threading
import weakref
from contextlib import closing, suppress
from unittest.mock import Mock

import pytest
from helpers import eventually, filled
from lamp import LAMP, Installed

from kvratchet.analysis.replay import replay
from kvratchet.events import LogError, read_log
from kvratchet.events.log.sqlite_log import SqliteLog
from kvratchet.runtime import BarrierLeader, Coordinator, Node, Router, Status
from kvratchet.runtime.core import log_writer


def interrupt_at_call(number):
    """Raise `KeyboardInterrupt` at the start of that call into the library, which is where Python would raise one."""
    calls = itertools.count()

    def trace(frame, kind, _):
        if frame.f_globals.get("__name__", "").startswith("kvratchet") and next(calls) == number:
            raise KeyboardInterrupt

    sys.settrace(trace)


@pytest.mark.slow
def test_ctrl_c_at_any_point_leaves_a_log_that_reopens_and_no_false_quarantine(tmp_path):
    for number in itertools.count():
        log, finished = tmp_path / f"{number}.db", False
        with suppress(KeyboardInterrupt), Node("n", log=log) as node:
            kv = node.register("kv", filled())
            node.close = lambda close=node.close: close(timeout=0.05)
            interrupt_at_call(number)
            try:
                node.sender(1, kv).close()
                node._host.flush()
                finished = True
            finally:
                sys.settrace(None)
        assert not replay([log]).mismatches
        Node("n", log=log).close()
        if finished:
            break
    assert number > 50


AFTER_MAIN = """
import sys, threading
from kvratchet.runtime import Node

def serve():
    threading.main_thread().join()
    with Node("n", log=sys.argv[1], durable=True) as node:
        node.declare_dead("p#1@tcp://127.0.0.1:1")

threading.Thread(target=serve).start()
"""


def test_a_node_logs_after_the_main_thread_has_returned(tmp_path):
    subprocess.run([sys.executable, "-c", AFTER_MAIN, tmp_path / "n.db"], check=True, timeout=30)
    assert [record.after for record in read_log(tmp_path / "n.db")] == ["dead"]


def test_a_closing_node_opens_no_more_rooms():
    rooms = []

    def keep_opening():
        with suppress(RuntimeError):
            rooms.extend(node.sender(id, kv) for id in itertools.count())

    with Node("n") as node:
        kv = node.register("kv", filled())
        thread = threading.Thread(target=keep_opening)
        thread.start()
        eventually(lambda: rooms)
    thread.join()
    assert all(room.failure and room.releasable for room in rooms)


def test_closing_wakes_a_subscriber_that_waits_on_the_node():
    waiting, raised = threading.Event(), []

    def subscriber(_):
        waiting.set()
        try:
            node.changes(None)
        except RuntimeError as error:
            raised.append(error)

    with Node("n", machines=[LAMP]) as node:
        node.subscribe(subscriber)
        node.submit(LAMP, "k", Installed())
        waiting.wait(10)
    assert raised


def test_a_second_node_of_the_same_name_is_refused_the_log_and_the_first_goes_on(tmp_path):
    options = {"machines": [LAMP], "log": tmp_path / "n.db", "durable": True}
    with Node("n", **options) as first, Node("another", **options):
        with pytest.raises(LogError, match="a running node named n already writes to it"):
            Node("n", **options)
        first.submit(LAMP, "k", Installed())
    assert [path.name for path in tmp_path.iterdir()] == ["n.db"]


def test_records_too_large_for_one_row_go_in_several(tmp_path, monkeypatch):
    monkeypatch.setattr(log_writer, "_MAX_BATCH_BYTES", 100)
    monkeypatch.setattr(log_writer, "_MERGED_ROW_BYTES", 100)
    with Node("n", machines=[LAMP], log=tmp_path / "n.db") as node:
        for key in "abcde":
            node.submit(LAMP, key, Installed())
    assert [record.key for record in read_log(tmp_path / "n.db")] == list("abcde")
    with closing(SqliteLog(tmp_path / "n.db", "read")) as log:
        assert [batch.count for batch in log.batches("n")] == [1] * 5


def test_ctrl_c_while_closing_still_stops_every_thread(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), Node("n") as node:
        node.register("kv", filled())
        monkeypatch.setattr(node._rooms, "drain", interrupt)
    node.close()
    assert set(threading.enumerate()) <= before


FORKS_AND_DIES = """
import os, sys
from kvratchet.runtime import Node
node = Node("n", log=sys.argv[1])
if os.fork() == 0:
    sys.stdin.read()
else:
    print(flush=True)
    os.read(0, 1)
os._exit(0)
"""


def test_a_log_is_held_by_its_nodes_process_and_not_by_a_fork_or_a_failed_start(tmp_path):
    log = tmp_path / "n.db"
    with subprocess.Popen(
        [sys.executable, "-c", FORKS_AND_DIES, log], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        with pytest.raises(LogError, match="already writes to it"):
            Node("n", log=log)
        parent.kill()
        parent.wait()
        with pytest.raises(TypeError, match="subclasses of Work"):
            Node("n", log=log, effects={int: print})
        Node("n", log=log).close()


@pytest.mark.parametrize("make", [Coordinator, lambda node: Router(node, coordinator=node.address)])
def test_a_node_closes_in_order_after_ctrl_c_in_a_requests_first_step(make, monkeypatch):
    with Node("n") as node:
        submitter, room = make(node), node.sender(1, node.register("kv", filled()))
        with monkeypatch.context() as patch, node._host.lock, pytest.raises(KeyboardInterrupt):
            patch.setattr(node._host.engine, "submit", Mock(side_effect=KeyboardInterrupt))
            submitter.submit("r", prompt_tokens=1, output_tokens=1)
    assert room.poll() is Status.FAILED


def test_ctrl_c_between_the_stages_of_closing_still_stops_the_node():
    def interrupt_at(calls):
        def trace(frame, event, _):
            is_stage = frame.f_code.co_filename.endswith("lifetime.py") and frame.f_code.co_name != "close"
            if is_stage and next(calls) == 0:
                raise KeyboardInterrupt

        return trace

    for call in range(20):
        node = Node("n")
        sys.settrace(interrupt_at(itertools.count(-call)))
        try:
            with suppress(KeyboardInterrupt):
                node.close()
        finally:
            sys.settrace(None)
        assert node._host.is_closed


def test_a_node_that_refuses_its_arguments_keeps_no_port():
    with Node("n") as node:
        address = node.address
    with pytest.raises(TypeError) as caught:
        Node("n", listen=address, machines=None)
    Node("n", listen=address).close()
    assert caught.value  # The traceback is still alive, so no garbage collection has freed the port.


def test_handles_that_have_ended_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        with Node("n") as node:
            handles = [BarrierLeader(node, "start", ["m"]), node.sender(1, node.register("kv", filled()))]
            while handles:
                handles[-1].close()
                node.changes()
                reference = weakref.ref(handles.pop())
                assert reference() is None
    finally:
        gc.enable()
