import os
from pathlib import Path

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


@pytest.fixture(scope="session")
def data():
    folder = os.environ.get("KVRATCHET_DATA")
    if not folder:
        pytest.skip("KVRATCHET_DATA does not name the folder of public traces (see docs/traces.md)")
    return Path(folder).resolve()
