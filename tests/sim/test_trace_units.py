"""Tests of the check that a trace's times are in its format's unit."""

import json
import re
import shlex

import pytest

from kvratchet.cli.main import main
from kvratchet.sim.planning import InputError, read_trace

ROWS = {
    "mooncake": lambda t: {"timestamp": t, "input_length": 600, "output_length": 7, "hash_ids": [1, 2]},
    "qwen-bailian": lambda t: {"timestamp": t, "input_length": 16, "output_length": 7, "hash_ids": [1], "chat_id": 1},
    "burstgpt": lambda t: {"Timestamp": t, "Request tokens": 600, "Response tokens": 7},
    "vidur": lambda t: {"arrived_at": t, "num_prefill_tokens": 600, "num_decode_tokens": 7},
    "measured-run": lambda t: {"queued_ts": t, "input_toks": 600, "output_toks": 7},
    "measured in ms": lambda t: ROWS["measured-run"](t) | {"first_token_ts": t + 90, "last_token_ts": t + 210},
    "measured in s": lambda t: ROWS["measured-run"](t) | {"first_token_ts": t + 0.09, "last_token_ts": t + 0.21},
}


def write_trace(folder, format, first, step, count):
    """Write a trace of `count` rows with times `step` apart, and return its path."""
    (path := folder / "file").write_text("\n".join(json.dumps(ROWS[format](first + step * n)) for n in range(count)))
    return path


@pytest.mark.parametrize(
    ("format", "first", "step", "count", "duration_s"),
    [
        ("mooncake", 0, 0.5, 600, 299.5),
        ("mooncake", 0, 1, 300, 299),
        ("mooncake", 1_700_000_000, 30, 3, 60),
        ("mooncake", 1_700_000_000_000_000, 500_000, 3, 1),
        ("mooncake", 0, 500_000, 600, 299.5),
        ("mooncake", 0, 500_000_000, 600, 299.5),
        ("qwen-bailian", 0, 500, 600, 299.5),
        ("burstgpt", 0, 1000, 600, 599),
        ("vidur", 0, 150.5, 101, 15.05),
        ("vidur", 1_700_000_000_000, 2, 3, 0.004),
        ("measured-run", 0, 500, 600, 299.5),
        ("measured in ms", 0, 2, 6, 0.01),
    ],
)
def test_times_in_another_unit_are_refused_with_options_that_read_them(
    tmp_path, capsys, format, first, step, count, duration_s
):
    path = write_trace(tmp_path, format, first, step, count)
    with pytest.raises(InputError, match=r"the unit of .* is in doubt") as refusal:
        read_trace(path)
    own, suspected = map(shlex.split, re.findall("give (--map [^;]*)", str(refusal.value)))
    unit = "ms" if format == "mooncake" else "s"
    assert own == [re.sub(r":[mun]?s\b", f":{unit}", word) for word in suspected] != suspected
    assert main(["trace", str(path), *suspected, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["requests"], found["duration_s"]) == (count, duration_s)
    assert found["block_tokens"] == {"mooncake": 512, "qwen-bailian": 16}.get(format)


@pytest.mark.parametrize(
    ("format", "first", "step", "count", "duration_s"),
    [
        ("mooncake", 0, 500, 600, 299.5),
        ("mooncake", 0, 10, 101, 1),
        ("mooncake", 0, 0, 100, 0),
        ("mooncake", 0, 1, 5, 0.004),
        ("mooncake", 0, 100.5, 101, 10.05),
        ("mooncake", 0, 15_000, 301, 4500),
        ("mooncake", 1_700_000_000_000, 1, 101, 0.1),
        ("mooncake", 0, 12.5, 3, 0.025),
        ("mooncake", 0, 16.5, 6001, 99),
        ("mooncake", 0, 2, 30_001, 60),
        ("mooncake", 20 * 86_400_000, 200, 601, 120),
        ("vidur", 0, 10, 721, 7200),
        ("vidur", 0, 20.5, 30_001, 615_000),
        ("burstgpt", 5, 120, 1001, 120_000),
        ("vidur", 0, 0.001, 601, 0.6),
        ("vidur", 0, 60, 31, 1800),
        ("vidur", 1_700_000_000, 600, 31, 18_000),
        ("measured in s", 0, 600, 31, 18_000),
    ],
)
def test_times_that_fit_their_formats_unit_are_read(tmp_path, format, first, step, count, duration_s):
    assert read_trace(write_trace(tmp_path, format, first, step, count)).duration_s == duration_s


def test_a_unit_that_the_user_gives_is_not_checked(tmp_path):
    fields = "time=timestamp:ms,input=input_length,output=output_length"
    assert read_trace(write_trace(tmp_path, "mooncake", 0, 0.5, 600), map=fields).duration_s == 0.2995


def read_times(folder, times, unit, name="sheet.csv"):
    """Read a CSV file that has these times, in that unit."""
    (path := folder / name).write_text("Request Time;in;out\n" + "".join(f"{time};100;7\n" for time in times))
    return read_trace(path, map=f"time=Request Time{unit},input=in,output=out")


@pytest.mark.parametrize(
    ("times", "unit"),
    [
        (["1.74194E+12"] * 3, ":ms"),
        (["1,74194E+12", "1,74194E+12", "1,74195E+12"], ":ms"),
        (["1.74E+09"] * 2, ":s"),
        (["1.741940e+18"] * 2, ":ns"),
    ],
)
def test_times_that_a_spreadsheet_has_rounded_are_refused(tmp_path, times, unit):
    with pytest.raises(InputError, match=r":3: Request Time is .* a spreadsheet has rounded the times"):
        read_times(tmp_path, times, unit)


@pytest.mark.parametrize(
    ("times", "duration_s"),
    [
        ([0] * 30, 0),
        ([1741940000000] * 30, 0),
        (["1.741940000000000000e+12"] * 30, 0),
        (["1E+03", "1E+03", "2E+03"], 1),
        ([1741939999000, "1.74194e+12", "1.74194e+12", 1741940001000], 2),
    ],
)
def test_requests_that_really_arrive_at_once_are_read(tmp_path, times, duration_s):
    trace = read_times(tmp_path, times, ":ms")
    assert (trace.duration_s, trace.warnings) == (duration_s, [])


@pytest.mark.parametrize("unit", [":s", ":ms", ":ns"])
@pytest.mark.parametrize(("step_s", "count"), [(1, 31), (3600, 31), (600, 3000)])
def test_serial_dates_in_another_unit_are_refused_with_the_map_that_reads_them(tmp_path, unit, step_s, count):
    times = [f"{45730.375 + n * step_s / 86_400:.8f}" for n in range(count)]
    with pytest.raises(InputError, match="give --map 'time=Request Time:d,input=in,output=out'"):
        read_times(tmp_path, times, unit)
    assert read_times(tmp_path, times, ":d").duration_s == pytest.approx(step_s * (count - 1), abs=0.001)


@pytest.mark.parametrize("format", ["mooncake", "burstgpt", "vidur"])
def test_serial_dates_in_a_known_format_are_refused(tmp_path, format):
    with pytest.raises(InputError, match=r"looks like a spreadsheet's date.*--map .*:d,"):
        read_trace(write_trace(tmp_path, format, 45730.375, 1 / 86_400, 31))


def test_times_that_only_begin_like_serial_dates_are_read(tmp_path):
    assert read_times(tmp_path, range(45730, 45760), ":s").duration_s == 29
    assert read_trace(write_trace(tmp_path, "mooncake", 45730, 2, 301)).duration_s == 0.6
    assert read_trace(write_trace(tmp_path, "measured in s", 45730, 0.001, 301)).duration_s == 0.3


def test_a_number_without_a_unit_is_refused_with_the_units(tmp_path):
    with pytest.raises(InputError, match="d for a spreadsheet's days"):
        read_times(tmp_path, [45730.375], "")


def test_a_formats_times_are_never_taken_for_days_since_1970(tmp_path):
    assert read_trace(write_trace(tmp_path, "vidur", 20_000, 1, 30)).duration_s == 29


@pytest.mark.parametrize("time", ["3/14/2025 9:00:01 AM", "14.03.2025", "14-Mar-25", "09:00:01"])
def test_a_date_in_a_local_format_is_refused_with_the_format_to_use(tmp_path, time):
    with pytest.raises(InputError, match="format the column as yyyy-mm-dd hh:mm:ss"):
        read_times(tmp_path, [time], "")


def test_a_workbook_is_refused_with_advice_but_text_under_such_a_name_is_read(tmp_path):
    (tmp_path / "book.xlsx").write_bytes(b"PK\x03\x04\x14\x00\x9f")
    with pytest.raises(InputError, match="export the sheet as CSV"):
        read_trace(tmp_path / "book.xlsx")
    assert len(read_times(tmp_path, [0, 1], ":s", "text.xls")) == 2
