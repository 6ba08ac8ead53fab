"""The records that wait for a slow or failing log are bounded in bytes."""

import threading

import anyio
import pytest
from helpers import eventually
from lamp import LAMP, Dimmed

from kvratchet.events import LogError, Record, read_log
from kvratchet.events.log.memory_log import MemoryLog
from kvratchet.events.log.store import DeposedError
from kvratchet.runtime import Node
from kvratchet.runtime.core import log_writer
from kvratchet.runtime.core.log_writer import LogWriter

KIB = 1024
PROMPT = Dimmed(1, ("x" * KIB,))


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for name, kib in {"_BEHIND_BYTES": 4, "_REFUSE_BYTES": 16, "_GROWTH_BYTES": 32, "_APPEND_BYTES": 4}.items():
        monkeypatch.setattr(log_writer, name, kib * KIB)


class CountingLog(MemoryLog):
    """Notes how many records each append has, and fails while `fails` is set."""

    def __init__(self):
        super().__init__()
        self.appends, self.fails = [], False

    def append(self, batches):
        if self.fails:
            raise LogError("the disk is full")
        self.appends.append(sum(batch.count for batch in batches))


def add(writer, first, count=1):
    """Give the writer `count` records of about 1 KiB each, as one step."""
    seqs = range(first, first + count)
    writer.add([Record("a#1", seq, 0.0, "lamp", "k", PROMPT, "off", "off", "ignored") for seq in seqs])


def waiting_bytes(writer):
    return sum(len(batch.payload) for batch in writer.backlog())


def test_a_disk_that_hangs_refuses_new_work_by_bytes_and_loses_nothing(tmp_path, monkeypatch):
    with Node("n", machines=[LAMP], log=tmp_path / "n.db") as node:
        writer, disk_resumes, last_seq = node._host.log_writer, threading.Event(), 0
        append = writer.log.append
        monkeypatch.setattr(writer.log, "append", lambda batches: disk_resumes.wait() and append(batches))
        monkeypatch.setattr(writer, "is_keeping_up", lambda: True)
        node.subscribe(lambda _: None)  # Each step then goes to the log writer at once.
        try:
            with pytest.raises(LogError, match="16,384 bytes of records wait"):
                while last_seq < 100:
                    last_seq = node.submit(LAMP, "k", PROMPT).seq
            assert waiting_bytes(writer) < 20 * KIB
        finally:
            disk_resumes.set()
        eventually(lambda: writer.error is None)
        node.submit(LAMP, "k", PROMPT)
    assert len(list(read_log(tmp_path / "n.db"))) == last_seq + 1


def test_one_cascade_above_the_limit_refuses_nothing_and_is_stored_at_once(monkeypatch):
    monkeypatch.setattr(log_writer, "_MAX_BATCH_BYTES", 2 * KIB)
    add(writer := LogWriter(log := CountingLog(), "a"), 1, count=100)
    assert writer.error is None and not writer.is_keeping_up()
    add(writer, 101)
    writer.store()
    assert (log.appends, writer.error, writer.backlog_bytes, writer._continuations) == ([100, 1], None, 0, set())


def test_a_backlog_is_stored_in_parts():
    writer = LogWriter(log := CountingLog(), "a")
    for seq in range(1, 11):
        add(writer, seq)
    writer.store()
    assert log.appends == [4, 4, 2] and writer.stored_seq == 10


def test_work_under_way_cannot_grow_the_backlog_for_ever():
    writer = LogWriter(log := CountingLog(), "a")
    log.fails = True
    for seq in range(1, 100):
        add(writer, seq)
        assert waiting_bytes(writer) < 36 * KIB
        writer.store()
    log.fails = False
    writer.store()
    assert isinstance(writer.error, DeposedError) and "the disk is full" in str(writer.error)
    assert log.appends == writer.backlog() == []


@pytest.mark.parametrize("awaited", [False, True])
def test_a_burst_waits_for_a_log_that_works_and_is_not_refused(tmp_path, monkeypatch, awaited):
    def append_once_waited_for(batches):
        eventually(lambda: host.log_writer in host.waits._waiters or host.is_closing or host.log_writer.error)
        append(batches)

    async def burst():
        for _ in range(100):
            await node.submit_async(LAMP, "k", PROMPT) if awaited else node.submit(LAMP, "k", PROMPT)

    with Node("n", machines=[LAMP], log=tmp_path / "n.db") as node:
        host, append = node._host, node._host.log_writer.log.append
        monkeypatch.setattr(host.log_writer.log, "append", append_once_waited_for)
        node.subscribe(lambda _: None)
        anyio.run(burst)
    assert len(list(read_log(tmp_path / "n.db"))) == 100
