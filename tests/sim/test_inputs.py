import pytest

from kvratchet.sim.generator import generate_conversations
from kvratchet.sim.inputs import InputError
from kvratchet.sim.scenario import Timing, read_scenario
from kvratchet.sim.trace import Arrival, Trace, read_mooncake

ROW = '{"timestamp": 1500, "input_length": 600, "output_length": 7, "hash_ids": [4, 5]}'


def written(tmp_path, text):
    (tmp_path / "file").write_bytes(text.encode())
    return tmp_path / "file"


def test_a_trace_as_saved_on_windows_reads_like_a_clean_one(tmp_path):
    later = ROW.replace("1500", "2000.0").replace("7", '"7"').replace("600", "600.0")
    trace = read_mooncake(written(tmp_path, f"\ufeff{later}\r\n\r\n{ROW}"))
    assert trace.arrivals == [Arrival(0.5, 600, 7, (4, 5)), Arrival(0, 600, 7, (4, 5))]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("time,in,out", "not a row of a Mooncake trace"),
        (ROW.replace("600", "-1"), "input_length"),
        (ROW.replace('"output_length": 7,', ""), "missing required field `output_length`"),
        (ROW.replace("600", "32000"), "63 blocks of 512, but there are 2 hash_ids"),
        (ROW.replace("1500", "1.7e12"), "over 7 days after the one before it, on line 1"),
        (ROW.replace("5]", f"{2**70}]"), "64 bits"),
    ],
)
def test_a_bad_row_is_named_by_line(tmp_path, row, complaint):
    with pytest.raises(InputError, match=f"file:3: .*{complaint}"):
        read_mooncake(written(tmp_path, f"{ROW}\n\n{row}\n"))


def test_hashes_follow_the_scenarios_block_size():
    one, other = Arrival(0, 1100, 1, (1, 2, 3)), Arrival(0, 1100, 1, (1, 8, 9))
    trace = Trace([one, other], 512)
    for size, full, shared in [(512, 2, 1), (128, 8, 4), (1024, 1, 0), (200, 5, 2)]:
        ours, theirs = trace.hashes_for(one, size), trace.hashes_for(other, size)
        assert (len(set(ours)), len(set(ours) & set(theirs))) == (full, shared)


def test_generated_traffic_is_seeded_and_multi_turn():
    arrivals = generate_conversations(1).arrivals
    assert arrivals == generate_conversations(1).arrivals != generate_conversations(2).arrivals
    prompts = {arrival.block_hashes for arrival in arrivals}
    assert sum(any(p[:end] in prompts for end in range(25, len(p))) for p in prompts) > len(prompts) / 3


def test_a_timing_table_leaves_out_zeros(tmp_path):
    scenario = read_scenario(written(tmp_path, "\ufeff[prefill.timing]\r\nstep_ms = 3\r\n[decode]\r\nworkers = 5"))
    assert (scenario.prefill.timing, scenario.decode.workers) == (Timing(step_ms=3), 5)


FAULT = '[[faults]]\nkind = "pause"\nnodes = ["{}"]\n'


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (
            "[prefill]\nworkers = 1\n[decode]\nworker = 2",
            ":4: unknown key decode.worker; did you mean workers?",
        ),
        ("[prefill]\nworkers = 1\n[decode]\nworkers = 0", ":4: decode.workers: Expected `int` >= 1"),
        ("\n[prefill]", r":2: .*add \[decode\]"),
        ("[union]", r":1: \[union\] pools"),
        ("[cache]\nhost_gb = 9\ndisk_gb = 0.01", r":3: \[cache\]: disk_gb=0.01 comes to 0 blocks"),
        ("\n[cache]", ":2: .*needs a tier"),
        ("\n[model", "not valid TOML"),
        ('[routing]\npolicy = "best"', ":2: routing.policy must be"),
        (FAULT.format("coordinator"), ":3: a pause or hang of the coordinator needs for_s"),
        (FAULT.format("decode-0") + FAULT.format("decode-9"), ":6: there is no node 'decode-9'"),
    ],
)
def test_a_bad_scenario_is_named_by_line(tmp_path, text, complaint):
    with pytest.raises(InputError, match=complaint):
        read_scenario(written(tmp_path, text))
