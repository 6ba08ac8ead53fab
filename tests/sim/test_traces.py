"""Tests of reading, profiling and generating traces."""

import gzip
import json
import math

import numpy as np
import pytest

from kvratchet.sim.planning import InputError, read_trace, simulate
from kvratchet.sim.planning.cluster import Cluster, make_world
from kvratchet.sim.planning.scenario import Model, Scenario, WorkerPool
from kvratchet.sim.traces.generator import generate_conversations
from kvratchet.sim.traces.profile import profile
from kvratchet.sim.traces.trace import Arrival, Trace

REQUESTS = [(0, 600, 7), (1.5, 1200, 12), (4, 30, 1)]
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n0,600,7\n1.5,1200,12\n4,30,1\n"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n{},600,7\r\n{},1200,12\r\n{},30,1"
ROW = '{"timestamp": 1500, "input_length": 600, "output_length": 7, "hash_ids": [4, 5]}'


@pytest.fixture
def read(tmp_path):
    def read(content, name="file", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(tmp_path / name, **options)

    return read


def requests_of(trace):
    return list(zip(trace.time_s.tolist(), trace.prompt_tokens.tolist(), trace.output_tokens.tolist(), strict=True))


def json_lines(time, input, output, per_s=1, **others):
    return "\n".join(json.dumps({time: 50 + t * per_s, input: i, output: o, **others}) for t, i, o in REQUESTS)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("mooncake", json_lines("timestamp", "input_length", "output_length", per_s=1000)),
        ("qwen-bailian", json_lines("timestamp", "input_length", "output_length", chat_id=1, parent_chat_id=-1)),
        ("azure", AZURE.format(*(f"2023-11-16 18:17:0{s}" for s in ("3.9799600", "5.4799600", "7.9799600")))),
        (
            "azure",
            AZURE.format("2024-05-12 00:00:00+00:00", "2024-05-12 00:00:01.500000+00:00", "2024-05-12T00:00:04Z"),
        ),
        ("vidur", VIDUR),
        (
            "burstgpt",
            "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
            "5,,1,GPT-4,600,7,607,API log\n6.5,a,1,GPT-4,1200,12,1212,API log\n9,b,2,ChatGPT,30,1,31,Conversation log",
        ),
        ("measured-run", json_lines("queued_ts", "input_toks", "output_toks", arrival_time=1e9, first_token_ts=None)),
    ],
)
def test_a_format_is_recognised_from_its_fields(read, format, text):
    for trace in (read(text), read(gzip.compress(text.encode()), "file.gz")):
        assert (trace.format, requests_of(trace)) == (format, REQUESTS)


SAVED = {
    "bom and crlf": "\ufeff" + VIDUR.replace("\n", "\r\n"),
    "cr": VIDUR.replace("\n", "\r"),
    "semicolons and decimal commas": VIDUR.replace(",", ";").replace(".", ","),
    "tabs": VIDUR.replace(",", "\t"),
    "case and spaces": VIDUR.upper().replace("_", " ").replace(",", " , "),
    "empty rows": VIDUR.replace("\n", "\n\n,,\n"),
    "title": "Traffic, week 12\nexported by hand,,\n\n" + VIDUR,
    "comments": VIDUR.replace("4,30", "# after lunch, more, or less\n4,30"),
    "json as python writes it": json_lines(
        "queued_ts", "input_toks", "output_toks", last_token_ts=math.nan, text="\ud83d"
    ),
    "a title with numbers": "Export 2024-05-12, 14:00, 3 nodes, 500 requests\n" + VIDUR,
    "a title above json": "Monday, May 12, 2024\n\n" + json_lines("queued_ts", "input_toks", "output_toks"),
    "an array as jackson writes it": "[ "
    + json_lines("queued_ts", "input_toks", "output_toks").replace("\n", ",\n")
    + " ]",
    "spaces after quotes": VIDUR.replace("1200", ' "1200" '),
    "a point that another row shows to be decimal": VIDUR.replace(",", ";")
    .replace("1.5", "1.500")
    .replace("4;", "4.0;"),
    "out of order": VIDUR.replace("0,600,7\n", "") + "0,600,7",
    "whole floats": VIDUR.replace("12\n", "12.0\n").replace("1200", "1.2E+03"),
    "thousands": VIDUR.replace("1200", '"1,200"'),
    "joined files": VIDUR.replace("4,30", VIDUR.splitlines()[0].upper() + "\n4,30"),
    "trailing delimiters": VIDUR.replace("\n", ",\n"),
    "a text column": VIDUR.replace("\n", ',"two\nlines, ""quoted"""\n').replace('"two\nlines, ""quoted"""', "note", 1),
    "json as windows saves it": "\ufeff"
    + json_lines("Arrived_At", "num_prefill_tokens", "num_decode_tokens")
    + "\r\n\r\n",
    "a json array": json.dumps(
        [{"arrived_at": t, "num_prefill_tokens": str(i), "num_decode_tokens": o / 1} for t, i, o in REQUESTS], indent=1
    ),
}
"""The same three requests, as various tools and people would save them."""


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, how):
    assert requests_of(read(SAVED[how])) == REQUESTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VIDUR.replace("1200", "-1"), ":3: num_prefill_tokens is '-1', not a whole number"),
        (VIDUR.replace("1200", "12.5"), ":3: .*not a whole number"),
        (VIDUR.replace("1200", ""), ":3: num_prefill_tokens is missing"),
        (VIDUR.replace("1.5", "nan"), ":3: arrived_at is 'nan', not a number"),
        (VIDUR.replace("1200", "1,200"), ":3: it has 4 cells, and the header has 3"),
        (VIDUR.replace(",", ";").replace("1200", "1.200"), ":3: .*decimal mark or a thousands separator"),
        (VIDUR.replace("1.5", "#DIV/0!"), ":3: arrived_at is '#DIV/0!'"),
        ("[\n{},\n{,}]", ":3: not valid JSON at column 2"),
        (VIDUR.replace("1200", '"1200'), ":3: its quotes do not pair up"),
        (VIDUR.replace("1200", "12.000"), ":3: .*decimal mark or a thousands separator"),
        (VIDUR.replace(",", ";").replace("1.5", "1.500"), ":3: it has '1.500', which may have a decimal mark"),
        (VIDUR.replace("1.5", '"1,500"').replace("4,", '"4,5",'), ":3: it has '1,500', which may"),
        (VIDUR.replace("1.5", '# a,"b\n1.5').replace("4,", '# 5"\n4,'), ":3: .*would take in the lines below"),
        (f'gth":5,"hash_ids":[1\n{ROW}', ":1: not valid JSON"),
        (VIDUR + "5,70,2\n6,100,3\n16.5,2000,25", ":7: this row holds the totals"),
        ("id," + VIDUR.replace("\n", "\na,") + "5,1,1\nAverage,2,400,5", ":6: a row that begins with 'Average'"),
        ("9,9,9\n" + VIDUR, ":1: this row stands above the header"),
        (VIDUR.replace("arrived_at", "arrived"), ":1: it looks like the vidur format, but lacks 'arrived_at'"),
        ("a,b,c\n1,2,3", ":1: no known format has the fields 'a', 'b', 'c': name yours"),
        (AZURE.format(1, 2, 3), ":2: TIMESTAMP is '1', a number, so give its unit"),
        (AZURE.format("2024-05-12 00:00:00", "2024-05-12 00:00:01Z", ""), ":3: .*unlike the first time"),
        (AZURE.format("01/02/2024 10:00", "", ""), ":2: .*a date like"),
        (f"{ROW}\n\n{ROW[:-9]}\n{ROW}", ":3: "),
        (f"{ROW}\n[1]", ":2: a row is a JSON object"),
        (f"{ROW}\n" + ROW.replace("600", "true"), ":2: input_length is True"),
        (f"{ROW}\n" + ROW.replace("[4, 5]", "[4, [5]]"), ":2: hash_ids .*where an id is a whole number or text"),
        (f'{ROW}\n{{"timestamp": {"[" * 100_000}', ":2: "),
        (json_lines("queued_ts", "input_toks", "output_toks", first_token_ts=1), ":1: .*on one clock"),
        (VIDUR.splitlines()[0], ": it holds no requests"),
        ("", ": it holds no requests"),
        (VIDUR.encode("utf-16"), ": it is not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_its_line_and_cause(read, content, message):
    with pytest.raises(InputError, match=f"file{message}"):
        read(content)


def test_a_gzip_file_that_was_cut_short_is_refused(read):
    with pytest.raises(InputError, match="ended before"):
        read(gzip.compress(VIDUR.encode())[:-9], "file.gz")


def test_a_map_names_any_fields_and_nanoseconds_since_1970_stay_exact(read):
    rows = [{"at": 1_700_000_000_000_000_999 + int(t * 1e9), "usage": {"in": i, "out": o}} for t, i, o in REQUESTS]
    assert (
        requests_of(read("\n".join(map(json.dumps, rows)), map="time=at:ns,input=usage.in,output=usage.out"))
        == REQUESTS
    )


@pytest.mark.parametrize(
    ("map", "message"),
    [
        ("time=t,input=i,output=o", "file:2: t is '0', a number, so give its unit"),
        ("time=t:min,input=i,output=o", "not 'min'"),
        ("time=t:s,input=i", "needs output="),
        ("time=t:s,input=i,output=prompts", "--map names 'prompts'.*did you mean prompt"),
    ],
)
def test_a_bad_map_is_refused(read, map, message):
    with pytest.raises(ValueError, match=message):
        read("t,i,o,prompt\n0,1,1,hello", map=map)


def test_equal_times_keep_their_order(read):
    rows = "".join(f"{at % 2},{at},1\n" for at in range(100))
    assert read(VIDUR.splitlines()[0] + "\n" + rows).prompt_tokens.tolist() == [*range(0, 100, 2), *range(1, 100, 2)]


def test_a_window_and_a_rate(read):
    assert requests_of(read(VIDUR, window=(1, math.inf)).faster(2)) == [(0, 1200, 12), (1.25, 30, 1)]
    with pytest.raises(InputError, match="no request arrives from 5 to 9 s; the last does at 4 s"):
        read(VIDUR, window=(5, 9))


@pytest.mark.parametrize("rate", [1e-320, 1e308])
def test_a_rate_that_would_overflow_the_times_is_refused(read, rate):
    with pytest.raises(ValueError, match="from 1e-9 to 1e9"):
        read(VIDUR).faster(rate)


def test_images_count_in_tokens(read):
    text = "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n2024-10-15T12:00:00.269Z,2,900,5"
    assert read(text, image_tokens=100).image_tokens.tolist() == [200]


def test_ids_that_hash_a_block_alone_are_chained(read):
    rows = [
        {"chat_id": 0, "timestamp": 0, "input_length": 48, "output_length": 1, "hash_ids": ids}
        for ids in ([1, 2, 3], [9, 2, 3], [1, 2, 7])
    ]
    assert profile(read("\n".join(map(json.dumps, rows))))["reusable_tokens"] == 32


def test_ids_may_be_text_in_a_cell(read):
    trace = read('t,i,o,h\n0,8,1,"[a1, 7]"\n1,8,1,a1|8', map="time=t:s,input=i,output=o,hashes=h", block_tokens=4)
    assert profile(trace)["reusable_tokens"] == 4


def test_a_block_size_that_does_not_fit_is_reported_and_stops_a_simulation(read):
    trace = read(ROW.replace("600", "100"))
    assert trace.block_tokens == 64 and "512 does not fit its hashes; 64 does" in profile(trace)["warnings"][0]
    trace = read(ROW, block_tokens=16)
    assert profile(trace)["reusable_tokens"] is None
    with pytest.raises(InputError, match=r"file:1: a block size of 16 does not fit .* 256 fits every row"):
        simulate(trace, Scenario())
    late_misfit = ROW.replace("1500", "9000").replace("600", "6000")
    assert simulate(read(f"{ROW}\n{late_misfit}", window=(0, 5)), Scenario())["completed"] == 1


def test_a_row_on_another_clock_stops_a_simulation(read):
    with pytest.raises(InputError, match="file:5: it comes over 7 days after the one before it, on line 4"):
        simulate(read(VIDUR + "1.7e9,1,1"), Scenario())


def test_hashes_follow_the_scenarios_block_size():
    trace = Trace.of([Arrival(0, 1100, 1, (1, 2, 3)), Arrival(0, 1100, 1, (1, 8, 9))], 512)
    for size, full, shared in [(512, 2, 1), (128, 8, 4), (1024, 1, 0), (200, 5, 2)]:
        first, second = trace.hashes_for(0, size), trace.hashes_for(1, size)
        assert (len(set(first)), len(set(first) & set(second))) == (full, shared)


def test_a_profile_has_hit_ratios_by_cache_size():
    """Four prompts of four blocks each are sent twice, in the same order."""
    arrivals = [Arrival(at, 40, 1, range(at % 4 * 4, at % 4 * 4 + 4)) for at in range(8)]
    sizes = profile(Trace.of(arrivals, 10))["hit_ratio_by_cache_size"]
    assert [tuple(size.values()) for size in sizes] == [(10, 0), (40, 0), (160, 0.5)]


def test_zero_token_rows_and_a_quiet_start_are_reported_and_every_row_is_served():
    trace = Trace.of([Arrival(0, 0, 5), Arrival(10, 5, 0), *(Arrival(50 + at / 2, 9, 2) for at in range(101))], 16)
    zeros, prefixes, quiet = profile(trace)["warnings"]
    assert zeros.startswith("2 rows have zero") and "no prefix data" in prefixes and "--window 50:" in quiet
    assert simulate(trace, Scenario())["completed"] == 103


def test_a_result_of_vllm_bench_is_a_measured_run(read):
    lists = {"start_times": [7, 8.5, 11], "input_lens": [600, 1200.0, 30], "output_lens": [3, 0, 1]}
    result = lists | {"ttfts": [0.5, 0, 0.25], "itls": [[0.125, 0.125], [], []], "errors": ["", "timed out", ""]}
    trace = read(json.dumps(result | {"generated_texts": ["<b>", "", ""]}))
    assert (trace.format, requests_of(trace)) == ("vllm-bench", [(0, 600, 3), (1.5, 1200, 0), (4, 30, 1)])
    np.testing.assert_equal([trace.ttft_s, trace.e2e_s], [[0.5, math.nan, 0.25], [0.75, math.nan, 0.25]])
    with pytest.raises(InputError, match="needs --save-detailed"):
        read('{"completed": 3, "total_input_tokens": 1830}')


def test_a_log_replays_as_the_trace_that_made_it(tmp_path):
    trace, scenario = generate_conversations(0, 15), Scenario(model=Model(block_tokens=64))
    trace.after_line[:] = 0  # A log has the times at which the turns were sent, and no sessions.
    Cluster(scenario, trace, make_world(scenario, trace, log=tmp_path / "run.db")).run()
    again = read_trace(tmp_path / "run.db")
    other = Scenario(model=Model(block_tokens=128), union=WorkerPool(workers=1))
    assert requests_of(again) == requests_of(trace)
    first, second = simulate(trace, other), simulate(again, other)
    assert first["cached_tokens"] == second["cached_tokens"] > 0 and first["e2e_ms"] == second["e2e_ms"]


def test_generated_traffic_is_seeded_and_multi_turn():
    one, same, other = map(generate_conversations, (1, 1, 2))
    assert requests_of(one) == requests_of(same) != requests_of(other)
    prompts = {tuple(one.hashes_for(row, 64)) for row in range(len(one))}
    assert sum(any(p[:end] in prompts for end in range(25, len(p))) for p in prompts) > len(prompts) / 3


AZURE_FILE, VIDUR_FILE = "azure/AzureLLMInferenceTrace_conv.csv", "vidur/splitwise_conv.csv"


@pytest.mark.parametrize(
    ("file", "answers"),
    [
        ("mooncake/conversation_trace.jsonl", ("mooncake", 12_031, 144_793_823, 4_122_048, 3536.999, 54_063_104)),
        (AZURE_FILE, ("azure", 19_366, 22_361_870, 4_088_665, 3501.721937, None)),
        (VIDUR_FILE, ("vidur", 19_366, 22_361_870, 4_088_665, 3501.721937, None)),
    ],
)
def test_the_public_traces_have_their_known_totals(data, file, answers):
    found = profile(read_trace(data / file))
    keys = ("format", "requests", "input_tokens", "output_tokens", "duration_s", "reusable_tokens")
    assert tuple(found[key] for key in keys) == answers


def test_the_azure_trace_and_vidurs_copy_simulate_alike(data):
    azure, vidur = read_trace(data / AZURE_FILE), read_trace(data / VIDUR_FILE)
    assert requests_of(azure) == requests_of(vidur)
    assert simulate(azure.part(slice(500)), Scenario()) == simulate(vidur.part(slice(500)), Scenario())
