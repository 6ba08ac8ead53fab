import pytest
from mock_engine import MockEngine


@pytest.fixture
def engine():
    """Return a function that starts a mock engine, which is stopped after the test."""
    started = []

    def start(*models, **options):
        started.append(MockEngine(*models or ["m"], **options))
        return started[-1]

    yield start
    for each in started:
        each.stop()
