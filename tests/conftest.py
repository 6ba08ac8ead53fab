import gc
import math
import os
from pathlib import Path

import edges
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "ci",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("ci")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "data" in item.fixturenames:
            item.add_marker("slow")


def pytest_collection_finish():
    """Or each full collection walks through torch and every test's code."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def data():
    folder = os.environ.get("KVRATCHET_DATA")
    if not folder:
        pytest.skip("KVRATCHET_DATA does not name the folder of public traces (see docs/reference/traces.md)")
    return Path(folder).resolve()


@pytest.fixture(params=["records", "snapshot"])
def records_or_snapshot(request, monkeypatch):
    """Run a test twice: a small log is read from its records, and a large one from the snapshot taken at its close."""
    if request.param == "snapshot":
        monkeypatch.setattr("kvratchet.runtime.core.log_writer.LogWriter.wants_snapshot", snapshot_at_close)


def snapshot_at_close(writer, *, is_closing=False):
    return is_closing and writer._snapshot_at_bytes < math.inf


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail a test that no longer takes the edges for which `tests/edges.txt` names it."""
    if not (wanted := edges.listed().get(item.nodeid)):
        return (yield)
    with edges.recording() as taken:
        result = yield
    assert not wanted - taken, "this test must take these edges, or tests/edges.txt must name another"
    return result
