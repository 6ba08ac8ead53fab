"""What a running node does when its log's files are removed or replaced."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from helpers import eventually
from lamp import LAMP, Installed
from store_suite import batch

from kvratchet.events import LogError, read_log
from kvratchet.events.log import locked_log
from kvratchet.events.log.file_lock import StreamLock, lock_file
from kvratchet.events.log.locations import open_log
from kvratchet.runtime import Node


@pytest.fixture
def path(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs/n.db"


def remove(*suffixes):
    return lambda path: [os.remove(f"{path}{suffix}") for suffix in suffixes]


def another_log(path, *batches):
    with closing(open_log(other := path.parent.parent / "other.db", "write")) as log:
        log.append(batches or [batch(1, 2, "z")])
    return other


REMOVALS = {
    "all": remove("", "-wal", "-shm", "-a.lock"),
    "main": remove(""),
    "wal": remove("-wal"),
    "shm": remove("-shm"),
    "wal and shm": remove("-wal", "-shm"),
    "folder": lambda path: shutil.rmtree(path.parent),
    "folder moved": lambda path: path.parent.rename(path.parent.with_name("moved")),
    "moved": lambda path: path.rename(path.with_name("moved.db")),
    "another log": lambda path: another_log(path).replace(path),
    "older copy": lambda path: another_log(path, batch(1, 3)).replace(path),
}


def seqs_after_kill(path, stream="a"):
    """Return the `seq` of each record that a restart would find now.

    Another process copies the files, since closing them in this one would drop our locks.
    """
    copy = path.parent.parent / "copy"
    shutil.rmtree(copy, ignore_errors=True)
    subprocess.run(["cp", "-r", path.parent, copy], check=True)
    with closing(open_log(copy / path.name, "write")) as log:
        return [seq for found in log.batches(stream) for seq in range(found.first_seq, found.last_seq + 1)]


@pytest.mark.parametrize("mode", ["write", "durable"])
@pytest.mark.parametrize("how", REMOVALS)
def test_a_write_returns_only_once_a_restart_would_find_the_whole_log(path, how, mode):
    with closing(open_log(path, mode, claim="a")) as log:
        log.append([batch(1, 3)])
        log.add_snapshot("a", 2, b"state", 0)
        REMOVALS[how](path)
        if mode == "durable":
            with pytest.raises(LogError, match=r"n\.db\S* was (removed|replaced)"):
                log.append([batch(3, 4)])
        log.append([batch(3, 4)])
        assert seqs_after_kill(path) == [1, 2, 3]
        log.append([batch(4, 5)])
        assert seqs_after_kill(path) == [1, 2, 3, 4] and log.snapshot("a", 2) == b"state"
        assert path.stat().st_mode & 0o777 == 0o600 and os.path.exists(lock_file(path, "a"))


@pytest.mark.parametrize("how", ["all", "main", "wal", "folder"])
def test_nodes_that_share_the_file_each_bring_their_records(path, how):
    with closing(open_log(path, "write", claim="a")) as a, closing(open_log(path, "write", claim="b")) as b:
        for seq in (1, 2, 3):
            a.append([batch(seq, seq + 1)])
            b.append([batch(seq, seq + 1, "b")])
            if seq == 1:
                REMOVALS[how](path)
        assert seqs_after_kill(path, "a") == seqs_after_kill(path, "b") == [1, 2, 3]


def test_what_a_removed_wal_held_is_safe_as_soon_as_that_is_noticed(path):
    with closing(open_log(path, "durable", claim="a")) as log:
        log.append([batch(1, 3)])
        REMOVALS["wal"](path)
        with pytest.raises(LogError):
            log.append([batch(3, 4)])
        assert seqs_after_kill(path) == [1, 2, 3]


@pytest.mark.parametrize(("durable", "how"), [(True, "folder"), (False, "main")])
def test_an_idle_node_writes_its_log_again_when_it_closes(path, durable, how):
    with Node("n", machines=[LAMP], log=path, durable=durable) as node:
        node.submit(LAMP, "k", Installed())
        REMOVALS[how](path)
    assert [record.key for record in read_log(path)] == ["k"]


@pytest.mark.parametrize("has_unwritten_records", [False, True])
def test_a_node_that_is_not_durable_leaves_a_removed_folder_removed_at_close(path, has_unwritten_records, caplog):
    with Node("n", machines=[LAMP], log=path) as node:
        node._host.driver.flush_s = 3600
        shutil.rmtree(path.parent)
        if has_unwritten_records:
            node.submit(LAMP, "k", Installed())
    assert not path.parent.exists() and caplog.text.count("its folder is gone") == 1


def notes(path):
    (other := path.with_name("notes")).write_text("some notes" * 100)
    return other


def copy_over(path):
    shutil.copyfile(another_log(path, batch(1, 90_000, "z")), path)


UNRECOVERABLE_CHANGES = {
    "by notes": lambda path: notes(path).replace(path),
    "by other records": lambda path: another_log(path, batch(1, 2, "n")).replace(path),
    "emptied": lambda path: os.truncate(path, 0),
    "copied over": copy_over,
    "copied over after it was shared": copy_over,
}


@pytest.mark.parametrize("how", UNRECOVERABLE_CHANGES)
def test_a_log_that_cannot_be_restored_refuses_work_and_a_dump_saves_the_state(path, how):
    node = Node("n", machines=[LAMP], log=path, durable=True)
    if "shared" in how:
        Node("other", log=path).close()
    node.submit(LAMP, "before", Installed())
    eventually(lambda: node._host.log_writer._snapshot is None)  # The log's thread is then off the connection.
    node._host.log_writer.log._db.empty_wal()
    UNRECOVERABLE_CHANGES[how](path)
    for key in ("after", "refused"):
        with pytest.raises(LogError, match=r"was (replaced|overwritten)"):
            node.submit(LAMP, key, Installed())
    with pytest.raises(LogError, match="call dump_log"):
        node.close()
    node.dump_log(dump := path.with_name("dump.db"))
    with Node("n", machines=[LAMP], log=dump) as node:
        assert [bool(node.get(LAMP, key)) for key in ("before", "after", "refused")] == [True, True, False]


def test_a_change_beside_a_running_node_gets_the_slow_check_only_once_that_node_is_idle(path, monkeypatch):
    with closing(open_log(path, "write", claim="a")) as a, closing(open_log(path, "write", claim="b")) as b:
        checks = []
        monkeypatch.setattr(a, "_is_intact", lambda: not checks.append(1))
        b.append([batch(1, 90_000, "b")])
        a.append([batch(1, 2)])
        b._rows("PRAGMA wal_checkpoint")
        a.append([batch(2, 3)])
        assert not checks
        monkeypatch.setattr(locked_log, "_CHECKPOINT_S", 0)
        os.utime(path, (1, 1))
        a.append([batch(3, 4)])
        assert checks


def test_a_vacuum_a_touch_and_a_change_of_directory_are_no_trouble(path, monkeypatch, caplog):
    monkeypatch.chdir(path.parent)
    with closing(open_log("n.db", "durable", claim="a")) as log:
        monkeypatch.chdir(path.parent.parent)
        os.utime(path, (1, 1))
        log.append([batch(1, 2)])
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.executescript("CREATE TABLE t AS SELECT zeroblob(99999); PRAGMA wal_checkpoint")
            log.append([batch(2, 3)])
            db.executescript("DROP TABLE t; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
        log.append([batch(3, 4)])
    assert seqs_after_kill(path) == [1, 2, 3] and not caplog.text


def test_a_removed_lock_is_taken_again_unless_another_process_has_it(path):
    holder = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(flush=True); input()"
    with closing(open_log(path, "write", claim="a")) as log:
        os.remove(lock := lock_file(path, "a"))
        with subprocess.Popen([sys.executable, "-c", holder, lock], stdin=-1, stdout=-1) as other:
            other.stdout.readline()
            try:
                with pytest.raises(LogError, match="a running node named a"):
                    log.append([batch(1, 2)])
            finally:
                other.communicate(b"\n")
        log.append([batch(1, 2)])
    assert not os.path.exists(lock) and seqs_after_kill(path) == [1]


def test_nodes_take_turns_at_restoring_a_file(path):
    with closing(open_log(path, "write", claim="a")) as log:
        REMOVALS["all"](path)
        restore_lock = StreamLock(path, "(restoring)")
        with pytest.raises(LogError, match="another node is restoring it"):
            log.append([batch(1, 2)])
        restore_lock.release()
        log.append([batch(1, 2)])
        assert seqs_after_kill(path) == [1]
