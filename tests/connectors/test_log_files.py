"""Where the processes of an engine write their logs."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from helpers import kvratchet

from kvratchet.connectors.common.log_files import LogFile, Owner
from kvratchet.connectors.common.settings import read_settings
from kvratchet.events import LogError, read_log


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def open_ranks(stack, name, ranks=1, replica=0, **settings):
    nodes = []
    for rank in range(ranks):
        place = {"rank": rank, "world_size": ranks, "leader": nodes[0].address if rank else None}
        place |= {"replica": replica} if replica else {}
        nodes.append(stack.enter_context(read_settings(settings, "settings").open_node(name, **place)))
    return nodes


def start_and_stop(engine, **settings):
    with read_settings(settings, "settings").open_node(engine):
        pass


def logs():
    return sorted(file.name for file in Path().glob("*.db"))


def test_each_rank_writes_its_own_file_and_story_reads_the_folder():
    with ExitStack() as stack:
        senders, receivers = open_ranks(stack, "p", 2), open_ranks(stack, "d", 2, log="mine.db")
        rooms = [node.sender("r", node.register("kv", np.ones((2, 4)))) for node in senders]
        for room in rooms:
            room.send([0])
        for node in receivers:
            rooms.append(node.receiver("r", node.register("kv", np.zeros((2, 4))), [1], source=senders[0].address))
        for room in rooms:
            room.wait(timeout=30)
    writers = {log: {record.node.partition("#")[0] for record in read_log(log)} for log in logs()}
    assert writers == {"p.db": {"p:0"}, "p.rank1.db": {"p:1"}, "mine.db": {"d:0"}, "mine.rank1.db": {"d:1"}}
    assert kvratchet("story", "r", ".").stdout.count("-> success") == 4


def test_replicas_and_engines_that_are_given_one_path_get_a_file_each():
    with ExitStack() as stack:
        open_ranks(stack, "a-dp1", replica=1, log="all.db")
        open_ranks(stack, "a", log="all.db")
        open_ranks(stack, "b", log="all.db")
        assert logs() == ["all.b.db", "all.db", "all.dp1.db"]


@pytest.mark.parametrize("settings", [{}, {"log": "all.db"}], ids=["default", "path"])
def test_a_name_is_refused_only_while_its_engine_runs(settings):
    with ExitStack() as stack:
        open_ranks(stack, "a", **settings)
        with pytest.raises(LogError, match="named a already writes"):
            start_and_stop("a", **settings)
    start_and_stop("a", **settings)
    assert len(logs()) == 1


def test_only_the_oldest_ended_logs_of_engines_without_a_name_are_removed():
    killed = "from kvratchet.connectors.common.settings import *; import os; Settings().open_node('killed')"
    subprocess.run([sys.executable, "-c", f"{killed}; os._exit(0)"], check=True)
    start_and_stop("named", name="named")
    start_and_stop("with-a-path", log="path.db")
    with ExitStack() as stack:
        open_ranks(stack, "running")
        for number in range(12):
            start_and_stop(f"ended-{number:02}")
            for file in Path().iterdir():  # A file system's clock may be too coarse to order the writes.
                os.utime(file, (0, file.stat().st_mtime - 1))
        ended = [f"ended-{number:02}.db" for number in range(3, 12)]
        assert logs() == [*ended, "killed.db", "named.db", "path.db", "running.db"]
    assert not [file for file in os.listdir() if "ended-00" in file]


def leave_old_log(name, start, end, *, killed):
    """Leave the files of an unnamed engine that ran between those times."""
    file = LogFile(None, Owner(name, 0, 0, is_named=False))
    times = {f".{name}.db.owner": start, f"{name}.db": end}
    if killed:
        times |= {f"{name}.db": start, f"{name}.db-wal": end, f"{name}.db-{name}.lock": start}
    for path, time in times.items():
        if not os.path.exists(path):
            Path(path).write_text("records")
        os.utime(path, (time, time))
    file.release()


@pytest.mark.parametrize("killed", [False, True])
def test_logs_are_ranked_by_their_last_write(killed):
    leave_old_log("oldest", 1, 2, killed=killed)
    leave_old_log("veteran", 10, 50, killed=killed)
    for number in range(10):
        leave_old_log(f"short-{number}", 20 + number, 21 + number, killed=killed)
    assert "veteran.db" in logs() and "short-0.db" not in logs()


def test_a_crash_loop_keeps_its_first_crash_also_after_earlier_kills():
    leave_old_log("first", 1, 2, killed=True)
    leave_old_log("second", 3, 4, killed=True)
    leave_old_log("veteran", 10, 9000, killed=True)
    for number in range(12):
        leave_old_log(f"loop-{number:02}", 10_000 + 100 * number, 10_090 + 100 * number, killed=True)
    assert logs() == ["first.db", *(f"loop-{number:02}.db" for number in range(3, 12)), "veteran.db"]
    assert not [file for file in os.listdir() if "second" in file]


@pytest.mark.parametrize("log", ["mysql://user:word@host/db", "postgres:user:word@host", "host=a password=word"])
def test_a_mistyped_url_makes_no_file(log):
    with pytest.raises(LogError, match="a log is a file, or a URL"):
        start_and_stop("a", log=log)
    assert not os.listdir()
