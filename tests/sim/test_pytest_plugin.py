"""The pytest plugin, in a pytest of its own."""

import re
import shlex
import subprocess
import sys

import pytest

QUICK_START = ["--assert=plain", "-p", "no:anyio", "-p", "no:xdist"]
"""Rewriting the asserts of the installed plugins would take most of each run."""

TESTS = """
import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies as st
from kvratchet.runtime import BlockAllocator
from kvratchet.sim import World

def aborted_room(world):
    node = world.node("d")
    room = node.receiver("room-7", node.register("kv", np.zeros((4, 4))), [0], source=world.address("p"))
    room.abort("the client left")
    return room

def test_passes(world):
    world.node("n").sleep(1000)

def test_leaks(world):
    BlockAllocator(world.node("n").register("kv", np.zeros((4, 4)))).allocate(1)

@pytest.mark.world(seed=5, allow=["hang"])
def test_asserts(world):
    assert aborted_room(world).failure is None

@settings(deadline=None, database=None, phases=[Phase.explicit, Phase.generate, Phase.shrink])
@given(seconds=st.integers(0, 10**6))
def test_searches(seconds):
    open("calls", "a").write(f"{seconds} ")
    with World() as world:
        assert aborted_room(world) and seconds < 1234
"""


def pytest_in(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", *QUICK_START, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stdout


def test_a_failure_shows_the_story_and_a_command_that_repeats_it(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    report = pytest_in(tmp_path)
    assert "3 failed, 1 passed in" in report and "block_leak" in report
    sections = report.split("-- kvratchet --")[1:]
    assert ["the client left" in section.partition("To repeat")[0] for section in sections] == [False, True, True]
    leaks, asserts, searches = re.findall("To repeat this case: pytest (.*)", report)
    assert (leaks, asserts) == ("test_it.py::test_leaks --world-seed=0", "test_it.py::test_asserts --world-seed=5")
    (tmp_path / "calls").unlink()
    again = pytest_in(tmp_path, *shlex.split(searches), "test_it.py::test_asserts", "--world-seed=9")
    assert "2 failed in" in again and "test_asserts --world-seed=9" in again
    assert (tmp_path / "calls").read_text() == "1234 "


def test_the_plugin_does_not_import_the_simulator_for_other_tests(tmp_path):
    (tmp_path / "test_it.py").write_text("import sys\ndef test_it(): assert 'kvratchet.sim' not in sys.modules")
    assert "1 passed" in pytest_in(tmp_path)


@pytest.mark.parametrize("case", ["junk", "junk:AAAA", "6.179.0:"])
def test_a_malformed_case_is_a_usage_error(tmp_path, capsys, case):
    assert pytest.main([str(tmp_path), f"--world-case={case}"]) == pytest.ExitCode.USAGE_ERROR
    assert f"{case!r} is not a case" in capsys.readouterr().err
