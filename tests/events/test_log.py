"""The SQLite and in-memory stores, digests, the writer's batching, and passwords in errors."""

import sqlite3
from contextlib import closing
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from store_suite import StoreSuite, batch

from kvratchet.events import LogError
from kvratchet.events.log.locations import open_log
from kvratchet.events.log.memory_log import MemoryLog
from kvratchet.events.log.reading import read_store
from kvratchet.events.log.sqlite_log import SqliteLog
from kvratchet.events.log.store import Digest
from kvratchet.runtime import Node
from kvratchet.runtime.core.log_writer import LogWriter


def change(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


class TestSqlite(StoreSuite):
    SET_FORMAT = "PRAGMA user_version = {}"

    @pytest.fixture
    def location(self, tmp_path):
        return tmp_path / "a ?#% b.db"

    @pytest.fixture
    def change(self, location):
        return partial(change, location)


def test_other_files_are_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("some notes of mine, long enough to be read as a header" * 9)
    change(tmp_path / "other.db", "CREATE TABLE mine (x)")
    for name in ("notes.txt", "other.db"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(LogError, match=name):
            SqliteLog(tmp_path / name, "write")
        assert (tmp_path / name).read_bytes() == before


def test_the_ring_keeps_the_newest():
    ring = MemoryLog(limit_bytes=2 * len(batch(1, 3).payload))
    ring.append([batch(1, 3), batch(3, 5)])
    assert len(list(read_store(ring))) == 4
    ring.append([batch(5, 7)])
    assert [kept.first_seq for kept in ring.batches("a")] == [3, 5]


def digest(*batches):
    result = Digest()
    for one in batches:
        result.add(one)
    return result.hex()


@given(st.integers(2, 39))
def test_a_digest_follows_the_records_and_not_their_batching(cut):
    assert digest(batch(1, cut), batch(cut, 40)) == digest(batch(1, 40)) != digest(batch(1, cut))


def test_a_digest_holds_for_batches_with_the_longest_array_header():
    assert digest(batch(1, 70_000)) == digest(batch(1, 40_000), batch(40_000, 70_000))


def test_a_backlog_is_stored_as_one_row_with_the_same_records():
    writer = LogWriter(MemoryLog(), "a")
    writer._backlog.extend([batch(1, 3), batch(3, 40), batch(40, 41)])
    writer.store()
    [row] = writer.log.batches("a")
    assert digest(row) == digest(batch(1, 41)) and writer.stored_seq == 40
    assert [record.seq for record in read_store(writer.log)] == list(range(1, 41))


def test_a_row_that_may_have_been_stored_is_offered_again_unchanged():
    class FailsOnce(MemoryLog):
        def append(self, batches):
            attempts.append([(row.first_seq, row.count) for row in batches])
            if len(attempts) == 1:
                raise LogError("no answer")

    attempts, writer = [], LogWriter(FailsOnce(), "a")
    for rows in ([batch(1, 3), batch(3, 4)], [batch(4, 9)]):
        writer._backlog.extend(rows)
        writer.store()
    assert (attempts, writer.stored_seq, writer.error) == ([[(1, 3)], [(1, 3)], [(4, 5)]], 8, None)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@[bad/db",
        "postgres://me:a@hunter2@/x",
        "postgres://me:hunter2/a@/x",
        "mysql://me:hunter2@db/x",
        "postgresql://?password=hunter2@hunter2&nonsense=1",
    ],
)
def test_a_bad_url_is_named_without_its_password(url):
    with pytest.raises(LogError, match="://") as raised:
        Node("n", log=url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "location",
    [
        "postgresql://kv@corp:SEKRET@127.0.0.1/db",
        "postgresql:/kv:SEKRET@127.0.0.1/db",
        " postgresql://kv:SEKRET@127.0.0.1/db",
        "jdbc:postgresql://127.0.0.1/db?password=SEKRET",
        "host=127.0.0.1 password=SEKRET",
        "host=127.0.0.1 password = SEKRET",
        "postgresql//kv:SEKRET@127.0.0.1/db",
        "kv:SEKRET@127.0.0.1/db",
        "postgresql://127.0.0.1/db?PASSWORD=SEKRET",
        "postgresql://127.0.0.1/db?password=S&SEKRET",
        "postgresql://kv:SEKRET@127.0.0.1/db?application_name=%ff",
    ],
)
def test_a_misspelt_url_is_refused_without_its_password(location):
    with pytest.raises(LogError) as raised:
        open_log(location, "write")
    assert "SEKRET" not in str(raised.value) and "127.0.0.1" in str(raised.value)
