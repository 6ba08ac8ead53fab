import pytest
from names_suite import NamesSuite, install, start

from kvratchet.events import LogError


@pytest.fixture
def location(url):
    return url


class TestPostgres(NamesSuite):
    pass


def test_a_renamed_standby_takes_no_lease(url):
    install("old", url)
    for _ in range(2):
        with start("new", url, standby=True) as node, pytest.raises(LogError, match="node name 'old'"):
            node.wait_leading(15)
