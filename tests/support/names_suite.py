"""The tests that every log store must pass about the names of its nodes."""

import subprocess
import sys
from contextlib import closing
from itertools import permutations
from pathlib import Path

import pytest
from lamp import LAMP, Installed, Removed, lamp_machine

from kvratchet.events import LogError
from kvratchet.events.log import old_groups
from kvratchet.events.log.locations import open_log
from kvratchet.runtime import Node, Timeouts, WorkerError, WorkerGroup

KILLED = """
import os, sys
from lamp import LAMP, Installed
from kvratchet.runtime import Node, Timeouts
node = Node("old", machines=[LAMP], log=sys.argv[1], durable=True, timeouts=Timeouts(lease=1))
node.submit(LAMP, "old", Installed())
os._exit(0)
"""


def start(name, location, **options):
    return Node(name, log=location, **{"machines": [LAMP], "durable": True, "timeouts": Timeouts(lease=1)} | options)


def install(name, location, **options):
    """Start a node, leave one lamp in its log, and close it."""
    with start(name, location, **options) as node:
        node.submit(LAMP, name, Installed())


def record_failed_group(node, name):
    """Leave the records of a group that the node led and whose rank never joined."""
    with pytest.raises(WorkerError):
        WorkerGroup.adopt(node, world_size=1, name=name, timeout=0.01)


class NamesSuite:
    """A subclass provides the fixture `location`, a path or URL where there is no log yet."""

    def test_a_renamed_node_is_refused_each_time_and_nothing_is_lost(self, location):
        install("old", location)
        for _ in range(2):
            with pytest.raises(LogError, match=r"lamp under the node name 'old'.*Node\('new', log=...\).close\(\)"):
                start("new", location)
        with start("old", location) as node:
            assert node.get(LAMP, "old")

    def test_a_node_that_is_renamed_right_after_a_kill_is_refused(self, location):
        subprocess.run([sys.executable, "-c", KILLED, location], cwd=Path(__file__).parent, check=True)
        with pytest.raises(LogError, match="'old'"):
            start("new", location)

    def test_entities_that_only_a_snapshot_holds_count(self, location):
        with Node("old", machines=[LAMP]) as node:
            node.submit(LAMP, "k", Installed())
        node.dump_log(location)
        with pytest.raises(LogError, match="'old'"):
            start("new", location)

    def test_nodes_that_have_run_together_restart_in_any_order(self, location):
        with start("a", location) as a:
            a.submit(LAMP, "a", Installed())
            start("idle", location).close()
            install("b", location)
            with pytest.raises(LogError, match="node name 'b', and"):
                start("renamed-b", location)
        for names in permutations(["a", "b", "idle"], 2):
            with start(names[0], location) as node, start(names[1], location):
                assert [key for key in "ab" if node.get(LAMP, key)] == [key for key in "ab" if key == names[0]]

    def test_a_node_is_added_later_by_opening_it_once_without_machines(self, location):
        install("a", location)
        Node("b", log=location).close()
        install("b", location)
        with closing(open_log(location, "read")) as log:
            assert (log.end("a"), log.end("b")) == (1, 1)

    def test_a_new_name_is_taken_where_there_is_nothing_to_resume(self, location):
        with start("a", location) as node:
            node.submit(LAMP, "nobody", Removed())
        install("b", location)
        start("c", location, machines=[lamp_machine(survives_restart=False)]).close()
        with closing(open_log(location, "read")) as log:
            assert log.streams() == ["a", "b", "c"]

    @pytest.mark.parametrize(("limit", "value"), [("_KEEP_GROUPS", 1), ("_KEEP_BYTES", 10)])
    def test_a_launch_drops_old_groups_but_no_running_one_and_no_other_node(self, location, monkeypatch, limit, value):
        monkeypatch.setattr(old_groups, limit, value)
        users = ["group-20261229", "group-20261230", "group-20261231", "group-of-mine"]
        for name in (*users, "group-ffffffff-0"):
            Node(name, log=location).close()
        with start("group-00000000", location) as running:
            record_failed_group(running, running.name)
            install("group-20261229", location)
            with start("group-20261230", location) as node:
                record_failed_group(node, "another")
            with start("group-20261231", location) as node:
                record_failed_group(node, node.name)
                node.submit(LAMP, "k", Installed())
            for name in ("group-ffffffff", "group-11111111"):
                with start(name, location, machines=[]) as node:
                    record_failed_group(node, name)
            with WorkerGroup.launch("group_ranks:plain", world_size=1, log=location) as group:
                new = [group._node.name, f"{group._node.name}-0"]
        with closing(open_log(location, "read")) as log:
            assert log.streams() == sorted(["group-00000000", "group-11111111", *users, *new])
            assert log.size_of("group-ffffffff") == 0 < log.size_of(new[1])
        for _ in range(2):
            WorkerGroup.launch("group_ranks:plain", world_size=1, log=location).close()
        with closing(open_log(location, "read")) as log:
            assert set(users) <= set(log.streams()) and not set(new) & set(log.streams())
