"""The commands report correctly on a log whose first records retention has dropped."""

import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest

from kvratchet.cli.main import main
from kvratchet.events import LogError, read_log
from kvratchet.events.log.snapshot import read_snapshot
from kvratchet.events.log.sqlite_log import SqliteLog
from kvratchet.runtime import Coordinator, Node
from kvratchet.runtime.core.log_waits import wait_stored
from kvratchet.sim.engines import Timing
from kvratchet.sim.planning import read_trace
from kvratchet.sim.planning.cluster import Cluster, make_world
from kvratchet.sim.planning.scenario import Model, Scenario, WorkerPool
from kvratchet.sim.traces.retention import dropped_from, kept_records
from kvratchet.sim.traces.trace import Arrival, Trace

REQUESTS = 120


@pytest.fixture(scope="module")
def full_log(tmp_path_factory):
    """A log in which a request arrives each second and lasts 3 s.

    Its blocks have 48 tokens, a size that cannot be guessed from the hashes.
    """
    path = tmp_path_factory.mktemp("whole") / "run.db"
    trace = Trace.of([Arrival(at, 96, 29, (1, at + 2)) for at in range(REQUESTS)], 48)
    pool = WorkerPool(workers=1, timing=Timing(step_ms=100))
    scenario = Scenario(model=Model(block_tokens=48), prefill=pool, decode=pool)
    world = make_world(scenario, trace, log=path)
    world._impl.disks._file.snapshot_every_bytes = 20_000
    Cluster(scenario, trace, world).run()
    return path


@pytest.fixture
def log(full_log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copy(full_log, "run.db")


def drop(log, stream):
    """Drop a stream's records up to its first snapshot after 30 s, and return how many requests the log still has."""
    with closing(SqliteLog(log, "read")) as store:
        seq = next(seq for seq in store.snapshots(stream) if read_snapshot(store, stream, seq).time > 30)
    with closing(sqlite3.connect(log)) as db, db:
        db.execute("DELETE FROM batches WHERE stream = ? AND first_seq <= ?", (stream, seq))
        db.execute("DELETE FROM snapshots WHERE stream = ? AND seq < ?", (stream, seq))
        db.execute("UPDATE streams SET forgotten = ? WHERE stream = ?", (seq, stream))
    return sum(record.event["@"] == "Submitted" for record in read_log(log))


def page_of(log):
    assert main(["report", log, "--out", "page.html"]) == 0
    with open("page.html") as page:
        return page.read()


def ms_by_state(page):
    rows = re.findall(r'"text">(\w+)<td class="text">(\w+)\s+<td>([\d,.]+)', page)
    return {(machine, state): float(ms.replace(",", "")) for machine, state, ms in rows}


def test_a_trace_counts_what_was_dropped_and_has_the_right_figures_for_the_rest(log, capsys):
    kept = drop(log, "coordinator")
    assert 0 < kept < REQUESTS and main(["trace", log, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["requests"], found["dropped_requests"], found["duration_s"]) == (kept, REQUESTS - kept, kept - 1)
    assert (found["block_tokens"], found["reusable_tokens"]) == (48, 48 * (kept - 1))
    assert main(["trace", log]) == 0 and f"after {REQUESTS - kept} earlier requests" in capsys.readouterr().out


@pytest.mark.parametrize("line", ["trace", "sim --window :3", "sweep --window :3 --prefill 1 --jobs 1"])
def test_each_command_that_takes_a_log_as_its_trace_says_what_was_dropped(log, capsys, line):
    warning = f"dropped {REQUESTS - drop(log, 'coordinator')} earlier requests"
    assert main([*line.split(), log, "--json"]) == 0
    printed = capsys.readouterr()
    assert warning in printed.err and warning in " ".join(json.loads(printed.out)["warnings"])


def test_records_says_what_was_dropped(log, capsys):
    drop(log, "coordinator")
    assert main(["records", log, "--key", "none"]) == 0
    assert re.search(r"dropped the first [\d,]+ records of coordinator", capsys.readouterr().err)


def test_a_report_covers_only_the_period_whose_requests_are_kept(log, capsys):
    expected = ms_by_state(page_of(log))
    kept = drop(log, "coordinator")
    page, warning = page_of(log), f"dropped {REQUESTS - kept} earlier requests"
    assert warning in page and warning in capsys.readouterr().err and f"<b>{kept}</b> of {kept} completed" in page
    assert float(re.search(r"<b>([\d.]+)</b> good a second", page)[1]) == pytest.approx(1, abs=0.08)
    assert ms_by_state(page) == pytest.approx(expected, rel=0.05)


def test_a_report_has_the_right_times_of_rooms_where_a_worker_keeps_less(log, capsys):
    expected = ms_by_state(page_of(log))
    assert drop(log, "prefill-0") == REQUESTS
    assert ms_by_state(page_of(log)) == pytest.approx(expected, rel=0.05)
    assert "early records of prefill-0" in capsys.readouterr().err and read_trace(log).warnings == []


def test_a_later_snapshot_gives_the_count_if_the_first_is_damaged_and_without_any_it_is_unknown(log):
    kept = drop(log, "coordinator")
    for which, count in (("seq IN (SELECT forgotten FROM streams)", REQUESTS - kept), ("true", None)):
        with closing(sqlite3.connect(log)) as db, db:
            db.execute(f"UPDATE snapshots SET checksum = 0 WHERE {which}")
        assert (len(trace := read_trace(log)), trace.dropped_requests) == (kept, count)
        assert "retention has dropped" in trace.warnings[0]


def test_a_reader_that_retention_overtakes_stops(log):
    with closing(SqliteLog(log, "read")) as store:
        dropped = dropped_from(store)
        drop(log, "coordinator")
        with pytest.raises(LogError, match="dropped those meanwhile"):
            list(kept_records(store, dropped))


def test_a_live_coordinators_retention_is_counted(tmp_path):
    with Node("c", log=tmp_path / "c.db", log_gb=0.0001, durable=True) as node:
        coordinator = Coordinator(node)
        for id in range(540):
            hashes = range(2**40, 2**40 + 200)  # They make each record large.
            coordinator.submit(id, prompt_tokens=3200, output_tokens=1, block_hashes=hashes).cancel()
            # Records are dropped at a snapshot, and a writer that falls behind takes too few of those.
            wait_stored(node._host, node._host.engine.seq, 30)
    trace = read_trace(tmp_path / "c.db")
    assert trace.dropped_requests > 0 and len(trace) + trace.dropped_requests == 540
