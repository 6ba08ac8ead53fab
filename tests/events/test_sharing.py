"""Several connections to one SQLite file."""

import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from store_suite import batch

from kvratchet.events import LogError, read_log
from kvratchet.events.log import sqlite_connection
from kvratchet.events.log.sqlite_log import SqliteLog


@pytest.fixture
def other(tmp_path):
    """A plain SQLite connection to the log, which stands in for another process."""
    SqliteLog(tmp_path / "n.db", "write").close()
    with closing(sqlite3.connect(tmp_path / "n.db", isolation_level=None)) as db:
        yield db


@pytest.fixture
def on_each_pause(monkeypatch):
    """Return a function that replaces each pause between retries by a callback. One pause counts as a second."""

    def install(act):
        def sleep(_):
            pauses.append(len(pauses) + 1)
            act(pauses[-1])

        pauses = []
        monkeypatch.setattr(sqlite_connection, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: len(pauses)))
        return pauses

    return install


def test_opening_waits_for_another_that_is_setting_the_file_up(tmp_path, other, on_each_pause, monkeypatch):
    def lock_after_checking(log):
        version = check_format(log)
        other.execute("BEGIN IMMEDIATE")
        return version

    other.execute("PRAGMA journal_mode = DELETE")
    check_format = SqliteLog._check_format
    monkeypatch.setattr(SqliteLog, "_check_format", lock_after_checking)
    on_each_pause(lambda _: other.commit())
    SqliteLog(tmp_path / "n.db", "write").close()
    other.execute("SELECT * FROM streams").fetchall()
    assert other.execute("PRAGMA journal_mode").fetchall() == [("wal",)]


def test_opening_and_reading_do_not_wait_for_a_writer(tmp_path, other, on_each_pause):
    other.execute("BEGIN IMMEDIATE")
    pauses = on_each_pause(lambda _: None)
    SqliteLog(tmp_path / "n.db", "write").close()
    assert list(read_log(tmp_path / "n.db")) == pauses == []


def test_a_writer_waits_for_as_long_as_others_commit(tmp_path, other, on_each_pause):
    def commit(pause):
        other.execute("INSERT INTO streams VALUES (?, 0)", [f"other-{pause}"])
        other.commit()
        if pause < 10:
            other.execute("BEGIN IMMEDIATE")

    with closing(SqliteLog(tmp_path / "n.db", "write")) as log:
        other.execute("BEGIN IMMEDIATE")
        pauses = on_each_pause(commit)
        log.append([batch(1, 2)])
        assert (len(pauses), log.end("a")) == (10, 1)

        other.execute("BEGIN IMMEDIATE")
        pauses = on_each_pause(lambda _: None)
        with pytest.raises(LogError, match="database is locked"):
            log.append([batch(2, 3)])
        assert len(pauses) == 6


def test_the_wal_stays_small_where_sqlite_finds_no_pause_to_restart_it(tmp_path):
    with closing(SqliteLog(tmp_path / "n.db", "write")) as log:
        log._rows("PRAGMA wal_autocheckpoint = 0")
        for seq in range(1, 13):
            log.append([batch(seq, seq + 1, key="k/" + "x" * 2**20)])
            assert (tmp_path / "n.db-wal").stat().st_size <= 8 * 2**20
