"""`KVRATCHET_LOG_DIR` stays bounded, and keeps the logs that explain a crash."""

import os
import shutil
import sqlite3
from contextlib import closing
from itertools import count

import pytest
from lamp import LAMP, Installed

from kvratchet.events import Record, read_log
from kvratchet.events.log import log_folder
from kvratchet.events.log.locations import open_log
from kvratchet.events.log.store import RecordBatch
from kvratchet.runtime import Node

DAY_S = 86_400


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KVRATCHET_LOG_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def add_log(folder):
    """Return a function that leaves the files of one start, a day after the previous one, and then removes old logs."""
    starts = count(1_600_000_000, DAY_S)

    def run(name="n", *, killed=False, seconds=1, kib=0):
        incarnation = (start := next(starts)) * 10**6
        path = folder / f"{name.replace(':', '.')}-{incarnation}.db"
        record = Record(f"{name}#{incarnation}", 1, 0.0, "lamp", "k" * 1024 * kib, Installed(), "", "", "applied")
        with closing(open_log(path, "write")) as log:
            log.append([RecordBatch.of(name, [record])])
        os.utime(path, (start + seconds,) * 2)
        if killed:
            (folder / f"{path.name}-{name}.lock").touch()
        log_folder.remove_old_logs(str(folder))
        return path

    return run


def kept(paths):
    """Return the indexes of the paths that still exist."""
    return [number for number, path in enumerate(paths) if path.exists()]


def test_starts_leave_the_newest_logs_and_those_of_running_nodes(folder):
    with Node("n", machines=[LAMP]):
        [running] = folder.glob("*.db")
        for number in range(9):
            with Node("n", machines=[LAMP]) as node:
                node.submit(LAMP, str(number), Installed())
        ended = sorted(set(folder.glob("*.db")) - {running})
        assert running.exists() and [next(read_log(path)).key for path in ended] == list("345678")
    assert {path.name.partition(".db")[0] for path in folder.iterdir()} == {path.stem for path in (running, *ended)}


def test_clean_starts_do_not_displace_a_crash(add_log):
    assert kept([add_log("n:1", killed=True), *(add_log("n:1") for _ in range(7))]) == [0, 3, 4, 5, 6, 7]


def test_a_crash_loop_keeps_its_beginning_and_its_end(add_log, folder):
    paths = [add_log(killed=True), add_log(), *(add_log(killed=True) for _ in range(8))]
    assert kept(paths) == [0, 1, 2, 5, 6, 7, 8, 9] and len(list(folder.glob("*.lock"))) == 7


@pytest.mark.parametrize("killed", [False, True])
def test_the_long_run_before_a_loop_of_short_ones_is_kept(add_log, killed):
    paths = [add_log(killed=killed, seconds=seconds) for seconds in (1, 1, 3600, 70, *[50] * 6)]
    assert kept(paths) == [0] * killed + [2, 5, 6, 7, 8, 9]


def test_nodes_with_ever_new_names_are_bounded_too(add_log, monkeypatch):
    monkeypatch.setattr(log_folder, "_MAX_LOGS", 3)
    assert kept([add_log(f"group-{number}", killed=number < 5) for number in range(10)]) == [0, 3, 4, 7, 8, 9]


def test_bytes_are_bounded_but_the_newest_log_stays(add_log, monkeypatch):
    monkeypatch.setattr(log_folder, "_MAX_BYTES", 600_000)
    paths = [add_log(kib=200) for _ in range(4)]
    assert kept(paths) == [2, 3]
    assert kept([*paths, add_log(kib=900)]) == [4]


def test_files_that_were_not_made_this_way_stay(add_log, folder, monkeypatch):
    monkeypatch.setattr(log_folder, "_MAX_LOGS", 1)
    notes, own, link, copy = (folder / f"n-150000000000000{number}.db" for number in range(4))
    notes.write_text("some notes" * 100)
    with Node("n", machines=[LAMP], log=own) as node:
        node.submit(LAMP, "k", Installed())
    shutil.copy(first := add_log(), renamed := folder / "keep.db")
    shutil.copy(first, copy)
    link.symlink_to(renamed)
    assert kept([first, add_log(), notes, own, link, copy, renamed]) == [1, 2, 3, 4, 5, 6]


def test_a_killed_log_of_a_newer_format_stays_and_an_empty_one_goes(add_log):
    first, newer, empty = (add_log(killed=True) for _ in range(3))
    with closing(sqlite3.connect(newer)) as db:
        db.execute("PRAGMA user_version = 99")
    times = empty.stat()
    os.truncate(empty, 0)
    for path in (newer, empty):
        os.utime(path, (0, times.st_mtime - 2 * DAY_S))
    for _ in range(5):
        add_log(killed=True)
    assert kept([first, newer, empty]) == [0, 1]


def test_the_folder_is_not_listed_again_for_each_log_that_is_removed(folder, monkeypatch):
    for number in range(30):
        open_log(folder / f"n-{1_700_000_000_000_000 + number}.db", "write").close()
        os.utime(folder / f"n-{1_700_000_000_000_000 + number}.db", (0, 0))
    listings = []
    with monkeypatch.context() as patch:
        for name in ("listdir", "scandir"):
            real = getattr(os, name)
            patch.setattr(os, name, lambda path, real=real: listings.append(path) or real(path))
        log_folder.remove_old_logs(str(folder))
    assert len(listings) <= 2 and len(list(folder.glob("*.db"))) == 5
