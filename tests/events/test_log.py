import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lamp import Installed

from kvratchet.events import LogError, Record, read_log
from kvratchet.events.log import Batch, DamagedLogError, Digest
from kvratchet.events.memory_log import MemoryLog
from kvratchet.events.reading import read_store
from kvratchet.events.sqlite_log import SqliteLog
from kvratchet.runtime.journal import Journal


def batch(first, end, stream="a"):
    records = [Record("a#1", n, 0.0, "lamp", "k", Installed(n), "(new)", "off", "applied") for n in range(first, end)]
    return Batch.of(stream, records)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a ?#% b.db"
    with closing(SqliteLog(path, "write")) as log:
        log.append([batch(1, 3), batch(3, 5), batch(5, 6)])
    return path


def change(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


def test_reopening_appends_and_events_read_without_their_classes(path):
    with closing(SqliteLog(path, "write")) as log:
        log.append([batch(6, 7)])
    assert [record.event for record in read_log(path)] == [{"@": "Installed", "watts": n} for n in range(1, 7)]


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        (
            "UPDATE batches SET payload = replace(payload, 'off', 'lit') WHERE first_seq = 3",
            "record 3 .* checksum",
        ),
        ("UPDATE batches SET count = 9 WHERE first_seq = 3", "record 3 .* checksum"),
        ("DELETE FROM batches WHERE first_seq = 3", "goes on at record 5 where 3 is due"),
    ],
)
def test_damage_is_named_and_what_precedes_it_is_read(path, statement, complaint):
    change(path, statement)
    seen = []
    with pytest.raises(DamagedLogError, match=complaint):
        seen.extend(record.seq for record in read_log(path))
    assert seen == [1, 2]


def test_a_second_writer_of_a_stream_stores_nothing(path):
    with closing(SqliteLog(path, "write")) as log, pytest.raises(LogError, match="another node named"):
        log.append([batch(6, 7), batch(5, 6)])
    assert len(list(read_log(path))) == 5


def test_a_newer_format_is_refused(path):
    change(path, "PRAGMA user_version = 2")
    with pytest.raises(LogError, match="format 2 is newer"):
        list(read_log(path))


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
    journal = Journal(MemoryLog(), "a")
    journal._backlog.extend([batch(1, 3), batch(3, 40), batch(40, 41)])
    journal.store()
    [row] = journal.log.batches("a")
    assert digest(row) == digest(batch(1, 41)) and journal.stored_seq == 40
    assert [record.seq for record in read_store(journal.log)] == list(range(1, 41))
