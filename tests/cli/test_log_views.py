"""The commands that read logs, and the `coordinator` command."""

import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from urllib.error import URLError
from urllib.request import urlopen

import pytest
from clusters import submit_request
from helpers import eventually, free_address
from lamp import LAMP, Heat, Installed, Removed, SwitchedOn
from sim_helpers import Side

from kvratchet.analysis import story as stories
from kvratchet.analysis.story import build_story
from kvratchet.cli.main import main
from kvratchet.events import Failure, read_log
from kvratchet.events.log.sqlite_log import SqliteLog
from kvratchet.fsm import NEW, NO_DEADLINE, Fail, Machine, State, edge
from kvratchet.runtime import Coordinator, Node, Router, Worker
from kvratchet.runtime.services import BUILT_IN
from kvratchet.sim import Crash, World


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in this process and returns its output. `command.err` has its stderr."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        printed = capsys.readouterr()
        command.err = printed.err
        return json.loads(printed.out) if "--json" in arguments and arguments[0] != "records" else printed.out

    return command


@contextmanager
def started(*arguments, **options):
    """Run a command in another process for the duration of the block."""
    line = [sys.executable, "-m", "kvratchet.cli", *map(str, arguments)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def lamps(path="n.db"):
    """Run a node with records 1 to 5: one lamp is off, one warms up for ever, and one has been removed."""
    with Node("n", machines=[LAMP], effects={Heat: lambda _: None}, log=path, durable=True) as node:
        for key in ("resting", "warm\x1b", "gone"):
            node.submit(LAMP, key, Installed())
        node.submit(LAMP, "warm\x1b", SwitchedOn())
        node.submit(LAMP, "gone", Removed())
        yield node


def test_stuck_and_story_know_a_users_states_without_their_code_while_the_node_runs(command):
    with lamps() as node:
        assert command("stuck", "n.db", "--json") == {"stuck": []}
        node.sleep(0.3)
        assert command("stuck", "n.db", "--after", 0.2).endswith("lamp warm\\x1b on n is warming, and waits for heat\n")
        assert command("story", "warm\x1b", "n.db").endswith("is still warming, and waits for heat.\n")


def test_state_counts_a_running_nodes_time_until_now(command):
    with lamps() as node:
        node.sleep(1)
        assert "has been warming for 0." not in command("state", "n.db")
        assert "has been warming for 0." in command("state", "n.db", "--at", 4)


def test_a_misspelt_filter_and_swapped_arguments_are_reported(command):
    with lamps():
        assert command("records", "n.db", "--state", "WARMING") == "" and "did you mean warming" in command.err
        assert command("records", "n.db", "--state", "warming") and not command.err
        assert command("story", "n.db", "gone", status=2) == "" and "the key comes first" in command.err


def test_a_story_ends_with_a_cause_that_only_the_peer_recorded():
    with World() as world:
        p, d = Side(world, "p"), Side(world, "d")
        p.sends("a", [1])
        d.receives("a", [5, 6], p)
        world.run(1)
        assert [line[-17:] for line in world.story("a").splitlines()[-2:]] == ["(too_few_blocks)."] * 2


def test_stuck_lists_a_quarantine_at_once_with_the_peer_to_declare_dead(command):
    with World(fences=False, log="run.db") as world:
        p, d = Side(world, "p"), Side(world, "d")
        p.sends("a", [1], last=False)
        d.receives("a", [5, 6], p)
        world.run(1)
        world.inject(Crash(nodes=("p",)))
        world.run(20)
    [row] = command("stuck", "run.db", "--node", "d", "--after", 1e6, "--json")["stuck"]
    assert (row["machine"], row["state"], row["writers"]) == ("hold", "quarantined", ["p#1@tcp://p:7000"])


def test_state_as_of_any_record(command):
    def states(*options):
        [node] = command("state", "n.db", *options, "--json")["nodes"]
        return [(entity["state"], entity["data"]) for entity in node["entities"]]

    with lamps():
        assert states("--at", 2) == [("off", None)] * 2
        assert states() == [("off", None), ("warming", None)]
        assert states("lamp:LAMP", "--all")[-1] == ("removed", {"watts": 40})
        assert command("state", "n.db", "--at", 6, status=2) == "" and "ends at record 5" in command.err


def test_records_are_filtered_and_exported(command):
    with lamps():
        rows = command("records", "n.db", "--key", "*n*", "--event", "Installed", "--json").splitlines()
        assert [json.loads(row)["key"] for row in rows] == ["resting", "gone"]
        open("empty.db", "w").close()
        assert command("records", ".", "--state", "removed").endswith("n 5  lamp gone  -> removed  Removed\n")


@pytest.mark.timeout(30)
@pytest.mark.parametrize("mode", ["--json", "--follow", "--new"])
def test_records_of_a_misspelt_node_are_refused_and_not_waited_for(command, mode):
    with lamps():
        assert command("records", "n.db", "--node", "m", mode, status=2) == "" and "there is n" in command.err


def test_a_misspelt_filter_is_reported_before_new_records_are_awaited(command):
    filters = ("--machine", "sender", "--event", "Expired", "--state", "faild")
    with lamps(), started("records", "n.db", "--new", *filters, stderr=subprocess.PIPE) as process:
        assert "did you mean failed" in process.stderr.readline()


def test_a_live_log_is_followed(command):
    with lamps() as node, started("records", "n.db", "--follow", "--json") as process:
        assert [json.loads(process.stdout.readline())["seq"] for _ in range(5)] == [1, 2, 3, 4, 5]
        node.submit(LAMP, "new", Installed())
        assert json.loads(process.stdout.readline())["key"] == "new"


@pytest.mark.parametrize("view", ["story resting", "stuck --after 0", "state", "records", "replay", "report --out o"])
def test_a_view_names_damage_shows_what_precedes_it_and_changes_nothing(command, tmp_path, view):
    with lamps():
        pass
    with closing(sqlite3.connect("n.db")) as db, db:
        db.execute("UPDATE batches SET topics = x'' WHERE first_seq = 5")
    before = (tmp_path / "n.db").read_bytes()
    shown = command(*view.split(), "n.db", status=1)
    assert "the batch of n that starts at record 5" in command.err and (tmp_path / "n.db").read_bytes() == before
    assert "lamp" in shown or view.startswith(("replay", "report"))


def test_a_log_is_read_from_a_folder_that_cannot_be_written(command, tmp_path, monkeypatch):
    with lamps():
        pass
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert len(list(read_log("n.db"))) == 5 and os.listdir(tmp_path) == ["n.db"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A log of three requests from a remote router, in small batches. One fails, and its id is HTML markup."""
    path = tmp_path_factory.mktemp("served") / "all.db"
    options = {"log": path, "durable": True}
    with Node("r", **options) as r, Node("u", **options) as u, Node("f", **options) as f:
        Coordinator(r)
        worker, router = Worker(u, "union", coordinator=r.address, instance="gpu"), Router(f, coordinator=r.address)
        for id in ("a", "b/c", "<script>"):
            request = submit_request(router, id)
            [job] = eventually(lambda: [job for job in worker.changes() if job.active])
            job.first_token()
            job.fail("<b>no</b>") if id == "<script>" else job.finish()
            eventually(lambda request=request: request.ended_at)
    return path


@pytest.mark.parametrize("key", ["a", "b/c", "<script>", "u", "gpu", "f"])
def test_the_index_leaves_nothing_out_of_a_story(served, key, monkeypatch):
    with closing(SqliteLog(served, "read")) as store:
        indexed = build_story(key, [store]).records
        monkeypatch.setattr("kvratchet.events.log.sql_log._MAX_TOPICS", 0)
        assert indexed and indexed == build_story(key, [store]).records


def test_a_live_run_has_a_report(command, served, tmp_path):
    command("report", shutil.copy(served, tmp_path), "--out", "page.html", "--ttft-ms", "p50=60000")
    page = (tmp_path / "page.html").read_text()
    assert "<b>2</b> of 3 completed" in page and "1 failed with worker_error" in page
    assert "Request &lt;script&gt;" in page and "<script" not in page and "<b>no" not in page
    assert command("report", "all.db", "--out", "all.db", status=2) == "" and "one of the logs" in command.err


def test_a_served_coordinator_resumes_after_a_kill_and_has_metrics(tmp_path):
    def scraped():
        try:
            with urlopen(f"http://127.0.0.1:{port}/metrics", timeout=5) as response:
                return response.read().decode()
        except URLError:
            return ""

    with socket.create_server(("127.0.0.1", 0)) as server:
        address, port = free_address(), server.getsockname()[1]
    serve = ("coordinator", "--listen", address, "--log", tmp_path / "r.db", "--durable", "--metrics-port", port)
    with Node("u") as u, Node("f") as f:
        worker, router = Worker(u, "union", coordinator=address), Router(f, coordinator=address)
        with started(*serve) as first:
            request = submit_request(router)
            [job] = worker.changes(30)
            first.send_signal(signal.SIGKILL)
        with started(*serve):
            eventually(lambda: 'entities{machine="request",node="coordinator",state="running"} 1.0' in scraped(), 30)
            job.finish(b"answer")
            assert (request.wait(30), request.attempts) == (b"answer", 1)


def test_story_knows_what_the_keys_of_each_built_in_machine_stand_for():
    known = [*stories._ROOM_MACHINES, *stories.REQUEST_MACHINES, *stories._NODE_MACHINES, *stories._GROUP_MACHINES]
    assert sorted(known) == sorted(machine.name for machine in BUILT_IN if machine.name != "coordinator")


def test_state_prints_the_data_and_the_failure_of_a_machine_that_is_named(command):
    with lamps() as node:
        node.submit(LAMP, "resting", Fail(Failure("blown", "the bulb blew")))
    assert "data" not in command("state", "n.db", "--all")
    shown = command("state", "n.db", "lamp:LAMP", "--all")
    assert "waits for heat\n    data: Lamp(watts=40)\n" in shown
    assert "blown: the bulb blew\n    data: Lamp(watts=40)\n" in shown


def make_other_database(path="other.db"):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE orders (id)")


@pytest.mark.parametrize("view", ["story resting", "stuck", "state", "records", "replay"])
def test_another_programs_database_is_skipped_only_in_a_folder(command, view):
    make_other_database()
    assert command(*view.split(), ".", status=2) == "" and "this folder has no kvratchet log" in command.err
    with lamps():
        pass
    assert command(*view.split(), ".") and command.err.count("skipping other.db") == 1
    assert command(*view.split(), ".", "other.db", status=2) == "" and "other.db: not a kvratchet log" in command.err


@pytest.mark.parametrize(("source", "offset"), [("n.db", 0), ("n.db", 68), ("n.db", 100), ("other.db", 4096)])
def test_a_damaged_file_in_a_folder_is_not_skipped(command, capsys, source, offset):
    make_other_database()
    with lamps():
        pass
    with open(shutil.copy(source, "damaged.db"), "r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 4)
    assert main(["state", "."]) != 0
    assert "kvratchet: damaged.db: " in capsys.readouterr().err


NESTED = Machine(
    "nested",
    states=[
        State("on", deadline=NO_DEADLINE, children=[State("dim", rank=0), State("bright", rank=1)]),
        State("gone", final=True),
    ],
    edges=[edge(NEW, Installed, "on"), edge("dim", SwitchedOn, "bright"), edge("on", Removed, "gone")],
)


def test_records_take_a_parent_state_if_its_machine_is_named(command):
    with Node("n", machines=[NESTED], log="n.db") as node:
        for event in (Installed(), SwitchedOn(), Removed()):
            node.submit(NESTED, "a", event)
    assert command("records", "n.db", "--state", "on") == "" and "only innermost states" in command.err
    shown = command("records", "n.db", f"{__name__}:NESTED", "--state", "on")
    assert [line.split()[6] for line in shown.splitlines()] == ["dim", "bright"] and not command.err
    assert command("records", "n.db", f"{__name__}:NESTED", "--state", "onn") == ""
    assert "did you mean on" in command.err and "innermost" not in command.err


@pytest.mark.parametrize(("arguments", "words"), [([], "machines of your own"), (["story"], "your own machine")])
def test_the_help_mentions_users_own_machines(capsys, arguments, words):
    with pytest.raises(SystemExit):
        main([*arguments, "--help"])
    assert words in " ".join(capsys.readouterr().out.split())
