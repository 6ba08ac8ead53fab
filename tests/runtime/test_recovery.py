"""What a node's log gives back after kills, a full disk, damage and changes of code."""

import json
import logging
import math
import re
import shutil
import sqlite3
import subprocess
import sys
from collections import namedtuple
from contextlib import closing
from functools import partial

import anyio
import pytest
from helpers import ROOT, eventually
from lamp import LAMP, Dimmed, Installed, Lamp, Removed

from kvratchet.analysis.replay import replay
from kvratchet.events import LogError, read_log
from kvratchet.events.log.sqlite_log import SqliteLog
from kvratchet.fsm import NEW, NO_DEADLINE, Data, Machine, State, edge
from kvratchet.runtime import Node
from kvratchet.runtime.core.fingerprint import fingerprint
from kvratchet.sim import Crash, FaultPlan, World

PROCESS = [sys.executable, ROOT / "tests/support/durable_process.py"]
SHORT = 0.0001


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_200_kills_at_random_instants_lose_no_acknowledged_event(tmp_path):
    result = json.loads(output_of(*PROCESS, "kills", tmp_path / "n.db", "200"))
    assert result["lost"] == 0 and result["checks"] >= 150 and result["acknowledged"] > 500
    replayed = replay([tmp_path / "n.db"], [LAMP])
    assert replayed.skipped and not replayed.mismatches


@pytest.mark.skipif(not shutil.which("strace"), reason="it needs strace")
def test_a_record_is_written_and_then_synced_before_it_is_acknowledged(tmp_path):
    traced = ["strace", "-f", "-y", "-s", "5000", "-e", "write,pwrite64,fsync,fdatasync", "-o", tmp_path / "calls"]
    output_of(*traced, *PROCESS, "acknowledge", tmp_path / "n.db")
    written, synced, acknowledged = set(), set(), []
    for call in (tmp_path / "calls").read_text().splitlines():
        lamps = set(re.findall(r"lamp-\d+-", call))
        if "acknowledged" in call:
            acknowledged.append(lamps <= synced)
        elif re.search(r"sync(\(\d+<.*-wal>\)| resumed>\)) += 0", call):
            synced |= written
        elif "n.db-wal" in call:
            written |= lamps
    assert acknowledged == [True] * 20


@pytest.mark.parametrize("durable", [True, False])
def test_a_loss_of_unsynced_writes_loses_acknowledged_events_only_on_a_node_that_is_not_durable(durable):
    acknowledged, lost = [], set()

    def install(node):
        lost.update(key for key in acknowledged if node.get(LAMP, key) is None)
        while node.now() < 3:
            acknowledged.append(node.submit(LAMP, f"{node.peer}{node.now()}", Installed()).key)
            node.sleep(0.0007)

    crashes = [Crash(nodes=("n",), at_s=0.01371 * n, for_s=0.001, lose_log_tail=True) for n in range(1, 60)]
    with World(faults=FaultPlan(faults=crashes)) as world:
        world.spawn("n", install, machines=[LAMP], durable=durable)
    assert len(acknowledged) > 1000 and bool(lost) != durable


def test_a_full_disk_stops_new_work_with_its_cause_and_the_node_recovers(tmp_path):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=1500k none "$0"'
    if subprocess.run([*private, mount, tmp_path], capture_output=True, check=False).returncode:
        pytest.skip("this machine does not let a test mount a small disk of its own")
    result = json.loads(output_of(*private, mount + ' && exec "$@"', tmp_path, *PROCESS, "fill", tmp_path))
    assert result["stored"] > 5 and "cannot write the log: database or disk is full" in result["error"]
    assert result["refused"] and not result["missing"]


def test_submissions_from_many_tasks_share_their_syncs(tmp_path):
    async def submit_all():
        async with anyio.create_task_group() as tasks:
            for number in range(500):
                tasks.start_soon(node.submit_async, LAMP, str(number), Installed())

    with Node("n", machines=[LAMP], log=tmp_path / "n.db", durable=True) as node:
        anyio.run(submit_all)
        with closing(SqliteLog(tmp_path / "n.db", "read")) as store:
            assert store.end("n") == 500 and len(list(store.batches("n"))) < 250


def write_long_log(path, machine=LAMP, records=2000, **options):
    """Write a log with one lamp that matters, followed by records that change nothing. Return its path."""
    with Node("n", machines=[machine], log=path, **{"log_gb": SHORT, **options}) as node:
        node.submit(machine, "k", Installed(8))
        for number in range(records):
            node.submit(machine, "nobody", Removed())
            if number % 100 == 0:
                with node._host.lock:
                    node._host.flush()
                eventually(lambda: not (node._host.log_writer.backlog() or node._host.log_writer._snapshot))
    return path


def reopened(path, machine, **options):
    with Node("n", machines=[machine], log=path, **options) as node:
        return node.get(machine, "k").data


def doubling(**options):
    rows = [edge(NEW, Installed, "off", apply=lambda _, e: Lamp(2 * e.watts)), edge("off", Removed, "removed")]
    states = [State("off", rank=0, deadline=NO_DEADLINE), State("removed", final=True)]
    return Machine("lamp", data=Lamp, states=states, edges=rows, **options)


def test_the_file_follows_live_state_and_not_history(tmp_path):
    path = write_long_log(tmp_path / "n.db", records=20_000)
    seqs = [record.seq for record in read_log(path)]
    assert path.stat().st_size < 500_000 and 500 < len(seqs) < 3000 and seqs == list(range(seqs[0], 20_002))
    assert reopened(path, LAMP) == Lamp(8)


def test_other_code_takes_the_entities_of_a_snapshot_as_they_are(tmp_path, caplog):
    assert reopened(write_long_log(tmp_path / "n.db"), doubling()) == Lamp(8) and not caplog.text


def test_a_rebuild_applies_the_new_code_and_its_result_stays(tmp_path):
    path, machine = write_long_log(tmp_path / "n.db", records=12_000, log_gb=math.inf), doubling()
    assert reopened(path, machine, rebuild=[machine]) == Lamp(16) == reopened(path, LAMP)


def test_a_rebuild_is_refused_without_the_first_records(tmp_path):
    path, machine = write_long_log(tmp_path / "n.db"), doubling()
    with pytest.raises(LogError, match="a rebuild needs every record of n"):
        reopened(path, machine, rebuild=[machine])
    assert reopened(path, machine) == Lamp(8)


def test_a_damaged_snapshot_gives_way_to_an_older_one(tmp_path, caplog):
    path = write_long_log(tmp_path / "n.db")
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE snapshots SET payload = payload || x'00' WHERE seq = (SELECT max(seq) FROM snapshots)")
    assert "snapshot of n" in replay([path], [LAMP]).mismatches[0]
    assert reopened(path, LAMP) == Lamp(8) and "does not match its checksum" in caplog.text


def test_no_record_is_dropped_while_a_machine_is_left_out(tmp_path):
    other = Machine(
        "other", states=[State("on", final=True)], edges=[edge(NEW, Installed, "on"), edge("on", Removed, "on")]
    )
    path = write_long_log(tmp_path / "n.db")
    first = next(read_log(path)).seq
    assert next(read_log(write_long_log(path, other))).seq == first and reopened(path, LAMP) == Lamp(8)


Pair = namedtuple("Pair", "first second")


class Counts(Data):
    counts: dict[str, tuple[float, ...]] | None = None


def counting(counts):
    rows = [edge(NEW, Installed, "off", apply=lambda *_: Counts(counts)), edge("off", Removed, "off")]
    return Machine("lamp", data=Counts, states=[State("off", rank=0, deadline=NO_DEADLINE)], edges=rows)


@pytest.mark.parametrize("values", [(1, math.nan), [1.0], Pair(1.0, 2.0)])
def test_data_has_the_same_types_before_and_after_a_restart(tmp_path, values):
    with Node("n", machines=[machine := counting({"a": values})], log=tmp_path / "n.db") as node:
        node.submit(machine, "k", Installed())
        live = node.get(machine, "k").data
    assert repr(reopened(tmp_path / "n.db", machine)) == repr(live) == repr(Counts({"a": tuple(map(float, values))}))


def test_data_that_does_not_fit_its_annotations_fails_its_entity_and_the_log_still_opens(tmp_path):
    with Node("n", machines=[machine := counting("eight")], log=tmp_path / "n.db") as node:
        node.submit(machine, "k", Installed())
        assert "Counts does not fit its annotations: Expected `object | null`" in node.get(machine, "k").failure.message
    assert reopened(tmp_path / "n.db", machine) == Counts()


def test_a_change_of_code_does_not_count_the_history_twice(tmp_path):
    path = write_long_log(tmp_path / "n.db", records=8000, log_gb=0.001)
    for machine in (doubling(), LAMP, doubling()):
        write_long_log(path, machine, records=1, log_gb=0.001)
    assert next(read_log(path)).seq == 1


def test_a_machine_whose_tombstones_have_expired_can_be_left_out(tmp_path):
    old = Machine("old", states=[State("on", final=True)], edges=[edge(NEW, Installed, "on")], tombstone_s=0)
    with Node("n", machines=[old], log=(path := tmp_path / "n.db")) as node:
        node.submit(old, "k", Installed())
    Node("n", machines=[old, LAMP], log=path).close()
    assert next(read_log(write_long_log(path))).seq > 1


def test_a_fingerprint_covers_a_lambdas_later_lines_and_a_partials_arguments():
    # fmt: off
    functions = [
        lambda lamp, event: lamp if event.watts
        else Lamp(1),
        lambda lamp, event: lamp if event.watts
        else Lamp(2),
        partial(max, 1),
        partial(max, 2),
    ]
    # fmt: on
    states = [State("on", final=True)]
    machines = [Machine("m", states=states, edges=[edge(NEW, Installed, "on", apply=apply)]) for apply in functions]
    assert len(set(map(fingerprint, machines))) == 4


def test_a_reader_that_is_overtaken_is_told_and_goes_on(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("kvratchet.events.log.sql_log.PAGE_BYTES", 1)
    records = read_log(path := write_long_log(tmp_path / "n.db"))
    next(records)
    with closing(SqliteLog(path, "write", keep_bytes=30_000)) as log:
        log.add_snapshot("n", newest := log.snapshots("n")[-1], log.snapshot("n", newest), 0)
    with caplog.at_level(logging.WARNING):
        assert list(records)[-1].seq == 2001 and "its writer has dropped those" in caplog.text


def test_a_log_in_memory_is_dumped_with_the_state_that_its_records_no_longer_show(tmp_path):
    with Node("n", machines=[LAMP]) as node:
        node.submit(LAMP, "k", Installed(8))
        for _ in range(600):
            node.submit(LAMP, "nobody", Dimmed(1, ("x" * 20_000,)))
        node.dump_log(tmp_path / "live.db")
        with pytest.raises(LogError, match="it exists"):
            node.dump_log(tmp_path / "live.db")
    node.dump_log(path := tmp_path / "closed.db")
    assert [list(read_log(tmp_path / name))[-1].seq for name in ("live.db", "closed.db")] == [601, 601]
    assert next(read_log(path)).seq > 1 and reopened(path, LAMP) == Lamp(8)


def test_an_environment_variable_turns_logs_on_and_changes_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("KVRATCHET_LOG_DIR", str(tmp_path / "logs"))
    for _ in range(2):
        with Node("n", machines=[LAMP]) as node, Node("n"):
            assert node.submit(LAMP, "k", Installed()).verdict == "applied"
    assert sorted(len(list(read_log(path))) for path in (tmp_path / "logs").glob("*.db")) == [0, 0, 1, 1]
