"""Closing a live node, also under Ctrl-C, after the main thread has returned, and around forks."""

import itertools
import subprocess
import sys
import threading
from contextlib import closing, suppress

import pytest
from helpers import eventually, filled
from lamp import LAMP, Installed

from kvratchet.analysis.replay import replay
from kvratchet.events import LogError, read_log
from kvratchet.events.log.sqlite_log import SqliteLog
from kvratchet.runtime import Node
from kvratchet.runtime.core import log_writer


def interrupt_at_call(number):
    """Raise `KeyboardInterrupt` at the start of that call into the library, which is where Python would raise one."""
    calls = itertools.count()

    def trace(frame, kind, _):
        if frame.f_globals.get("__name__", "").startswith("kvratchet") and next(calls) == number:
            raise KeyboardInterrupt

    sys.settrace(trace)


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
