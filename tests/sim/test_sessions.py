"""Tests of traces whose requests are the turns of sessions. Every request takes one second."""

import json

import pytest

from kvratchet.sim.engines import Timing
from kvratchet.sim.planning import InputError, read_trace
from kvratchet.sim.planning.paths import replay
from kvratchet.sim.planning.scenario import Network, Scenario, WorkerPool
from kvratchet.sim.planning.summary import request_rows
from kvratchet.sim.traces.profile import profile

CLUSTER = Scenario(network=Network(latency_us=0), union=WorkerPool(workers=8, timing=Timing(step_ms=1000)))
SIZES = {"input_length": 100, "output_length": 1}


@pytest.fixture
def read(tmp_path):
    def read(*rows, **options):
        (tmp_path / "trace").write_text("".join(json.dumps(SIZES | row) + "\n" for row in rows))
        return read_trace(tmp_path / "trace", **options)

    return read


def starts(trace, concurrency=None):
    return [round(row["arrival_s"], 3) for row in request_rows(replay(CLUSTER, trace, None, concurrency))]


def test_a_turn_starts_its_delay_after_the_one_before_has_ended(read):
    rows = [{"session_id": "a", "timestamp": 0}, {"session_id": "b", "timestamp": 100}, {"timestamp": 200}]
    trace = read(*rows, {"session_id": "a", "delay": 500}, {"session_id": "a", "delay": 0, "timestamp": 9000})
    assert starts(trace) == [0, 0.1, 0.2, 1.5, 2.5]
    assert starts(trace.faster(2)) == [0, 0.05, 0.1, 1.25, 2.25]


def test_a_session_keeps_its_place_among_a_fixed_number_while_its_user_thinks(read):
    trace = read({"session_id": 1}, {"session_id": 1, "delay": 3000}, {"session_id": 2})
    assert (starts(trace), starts(trace, concurrency=1)) == ([0, 4, 0], [0, 4, 5])


def test_a_turn_without_a_think_time_keeps_its_time_unless_its_parent_ends_later(read):
    turns = [(0, 10, -1), (0.2, 11, 10), (0.3, 12, 10), (7, 13, 11), (7.1, 14, 999), (7.5, 15, 13)]
    rows = [{"timestamp": at, "chat_id": id, "parent_chat_id": parent} for at, id, parent in turns]
    assert starts(read(*rows)) == [0, 1, 1, 7, 7.1, 8]
    assert starts(read(*rows, window=(7, 9))) == [0, 0.1, 1]


def test_a_session_goes_on_after_a_turn_has_failed(read):
    trace = read({"session_id": 1, "input_length": 10**8}, {"session_id": 1, "delay": 250})
    assert starts(trace) == [0, 0.25]


@pytest.mark.parametrize(
    ("row", "message"),
    [({"session_id": 2}, "timestamp is missing"), ({"session_id": 1, "delay": -1}, "delay is -1, not a time from 0")],
)
def test_a_bad_turn_is_named_by_line(read, row, message):
    with pytest.raises(InputError, match=f"trace:2: {message}"):
        read({"session_id": 1, "timestamp": 0}, row)


def test_sub_agents_run_beside_their_parent_and_sessions_share_no_blocks(tmp_path):
    def turn(t, think_time):
        return {"t": t, "in": 64, "out": 1, "hash_ids": [1], "think_time": think_time}

    helper = {"t": 0.5, "type": "subagent", "requests": [turn(0.25, 0), turn(30, 2)]}
    for name in "ab":
        session = {"block_size": 64, "requests": [turn(0, 0), helper, turn(60, 3)]}
        (tmp_path / f"{name}.json").write_text(json.dumps(session, indent=1 if name == "a" else None))
    assert starts(read_trace(tmp_path / "a.json")) == [0, 0.75, 3.75, 4]
    assert profile(read_trace(tmp_path))["reusable_tokens"] == 2 * 3 * 64
    (tmp_path / "c.json").write_text('{"block_size": 64, "requests": [{"t": 1}]}')
    with pytest.raises(InputError, match=r"c\.json: .*lacks `in` or `out`"):
        read_trace(tmp_path)


def test_wekas_sessions_have_their_published_totals(data):
    found = profile(read_trace(data / "weka"))
    assert (found["requests"], found["input_tokens"], found["output_tokens"]) == (98, 4_830_570, 51_765)


def test_a_map_names_the_fields_of_sessions_and_a_misspelt_one_is_refused(read):
    rows = {"at": 0, "chat": "x"}, {"at": 0.1, "chat": "x", "pause": 2}
    fields = "time=at:s,input=input_length,output=output_length,session=chat"
    assert starts(read(*rows, map=f"{fields},think=pause:s")) == [0, 3]
    with pytest.raises(InputError, match="--map names 'paws', and no row has a value for it"):
        read(*rows, map=f"{fields},think=paws:s")
