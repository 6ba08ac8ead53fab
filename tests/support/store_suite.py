"""The tests that every log store must pass."""

import json
import math
from contextlib import closing

import pytest
from helpers import eventually, kvratchet
from lamp import LAMP, Installed

from kvratchet.events import LogError, Record, read_log
from kvratchet.events.log.locations import open_log
from kvratchet.events.log.reading import read_store
from kvratchet.events.log.store import DamagedLogError, Position, RecordBatch
from kvratchet.runtime import Coordinator, Node


def batch(first, end, stream="a", key="k"):
    """Return a batch of the records from `first` up to `end`. It is indexed only if `key` is given."""
    records = [Record("a#1", n, 0.0, "lamp", key, Installed(n), "(new)", "off", "applied") for n in range(first, end)]
    return RecordBatch.of(stream, records, indexed=key != "k")


def run_json(*arguments):
    result = kvratchet(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


class StoreSuite:
    """A subclass provides two fixtures and a constant.

    `location` is a path or URL where there is no log yet, `change` runs a SQL statement on that log, and `SET_FORMAT`
    is the statement that sets the log's format, with `{}` for the number.
    """

    @pytest.fixture
    def path(self, location):
        with closing(open_log(location, "write")) as log:
            log.append([batch(1, 3), batch(3, 5), batch(5, 6)])
        return location

    def test_reopening_appends_and_events_read_without_their_classes(self, path):
        with closing(open_log(path, "write")) as log:
            log.append([batch(6, 7)])
        assert [record.event for record in read_log(path)] == [{"@": "Installed", "watts": n} for n in range(1, 7)]

    @pytest.mark.parametrize(
        ("statement", "message"),
        [
            (
                "UPDATE batches SET payload = (SELECT payload FROM batches WHERE first_seq = 1) WHERE first_seq = 3",
                "record 3 .* checksum",
            ),
            ("UPDATE batches SET count = 9 WHERE first_seq = 3", "record 3 .* checksum"),
            ("DELETE FROM batches WHERE first_seq = 3", "goes on at record 5 where 3 is due"),
        ],
    )
    def test_damage_is_named_and_what_precedes_it_is_read(self, path, change, statement, message):
        change(statement)
        seen = []
        with pytest.raises(DamagedLogError, match=message):
            seen.extend(record.seq for record in read_log(path))
        assert seen == [1, 2]

    def test_a_second_writer_of_a_stream_stores_nothing(self, path):
        with closing(open_log(path, "write")) as log, pytest.raises(LogError, match="another node named"):
            log.append([batch(6, 7), batch(5, 7)])
        assert len(list(read_log(path))) == 5

    def test_a_newer_format_is_refused(self, path, change):
        change(self.SET_FORMAT.format(99))
        with pytest.raises(LogError, match="format 99 is newer"):
            list(read_log(path))

    def test_a_log_of_format_1_is_read_as_it_is_and_migrated_by_a_writer(self, path, change):
        records = list(read_log(path))
        change("DROP TABLE followers")
        change(self.SET_FORMAT.format(1))
        assert list(read_log(path)) == records != []
        for _ in range(2):
            with closing(open_log(path, "write")) as log:
                log.save_position("a", "totals", Position(1, math.inf))
                assert log.positions("a") == {"totals": Position(1, math.inf)}
        assert list(read_log(path)) == records

    def test_a_follower_resumes_and_retention_waits_for_it(self, location):
        seen = []
        for number in range(3):
            with Node("n", machines=[LAMP], log=location, log_gb=0.0001, durable=True) as node:
                follower = node.follow("all", lambda record: seen.append(record.seq))
                follower.wait(30)
                follower.close()
                for key in range(150):
                    node.submit(LAMP, f"{number}-{key:1000}", Installed())
        assert seen == list(range(1, 301))
        assert [record.seq for record in read_log(location, after=447)] == [448, 449, 450]

    def test_reading_makes_no_log(self, location):
        for _ in range(2):
            with pytest.raises(LogError, match=r"no such file|holds no kvratchet log"):
                list(read_log(location))

    def test_pages_join_up_and_topics_narrow_them(self, location):
        written = [batch(n, n + 1, key=f"key-{n % 3}/{'x' * (600_000 if n % 1000 < 3 else 1)}") for n in range(1, 2500)]
        with closing(open_log(location, "write")) as log:
            log.append([*written, batch(2500, 2501)])
            log.append([batch(1, 2, "b")])
            assert (log.streams(), log.end("a"), list(log.batches("a", 7))[:-1]) == (["a", "b"], 2500, written[7:])
            narrowed = [record.seq for record in read_store(log, ["key-0"])]
        assert narrowed == [*range(3, 2500, 3), 2500, 1]

    def test_snapshots_let_old_records_go(self, location, change):
        with closing(open_log(location, "write", keep_bytes=1500)) as log:
            for first in range(1, 50, 10):
                log.append([batch(first, first + 10)])
                log.add_snapshot("a", first + 9, b"state %d" % first, 1000)
            assert (log.truncated_through("a"), log.snapshots("a")) == (30, [30, 40, 50])
            assert log.snapshot("a", 50) == b"state 41"
            assert [record.seq for record in read_store(log)] == list(range(31, 51))
            change("UPDATE snapshots SET checksum = 1")
            with pytest.raises(DamagedLogError, match="checksum"):
                log.snapshot("a", 50)

    @pytest.mark.parametrize("log_gb", [0.0001, math.inf])
    def test_a_node_resumes_and_keeps_its_name_to_itself(self, location, log_gb):
        options = {"log": location, "log_gb": log_gb, "durable": True, "machines": [LAMP]}
        with Node("n", **options) as node:
            for watts in range(1500):
                node.submit(LAMP, f"lamp-{watts % 50}-{watts // 50 % 2}", Installed(watts))
            with pytest.raises(LogError, match="a running node named n"):
                Node("n", **options)
            Node("other", **options).close()
            before = node.get(LAMP, "lamp-7-1")
        with Node("n", **options) as node, closing(open_log(location, "read")) as log:
            assert node.get(LAMP, "lamp-7-1") == before is not None
            assert bool(log.truncated_through("n")) == (log_gb < 1)
            assert log.has_writer("n") and not log.has_writer("other")

    def test_a_dump_goes_only_where_nothing_is_lost(self, location):
        with Node("n", machines=[LAMP]) as node:
            node.submit(LAMP, "k", Installed(40))
        node.dump_log(location)
        with pytest.raises(LogError, match="a dump goes to a new"):
            node.dump_log(location)
        assert [record.key for record in read_log(location)] == ["k"]

    def test_every_command_takes_it(self, location, tmp_path):
        (trace := tmp_path / "trace.jsonl").write_text('{"timestamp": 0, "input_length": 9, "output_length": 2}\n' * 3)
        for _ in range(2):
            simulated = run_json("sim", trace, "--log", location, "--report", tmp_path / "sim.html")
        assert run_json("replay", location)["digest"] == simulated["digest"]
        assert run_json("story", "1", location)["records"] and run_json("state", location)["nodes"]
        assert (run_json("stuck", location), run_json("trace", location)["requests"]) == ({"stuck": []}, 3)
        assert "Submitted" in kvratchet("records", location, "--machine", "request").stdout
        assert kvratchet("report", location, "--out", tmp_path / "sim.html").returncode == 0

    def test_a_simulation_does_not_replace_a_live_log(self, location):
        with Node("n", log=location) as node:
            Coordinator(node).submit("r", prompt_tokens=1, output_tokens=1)
            eventually(lambda: list(read_log(location)))
        assert "log of a live node" in kvratchet("sim", "--log", location).stderr
        assert list(read_log(location))
