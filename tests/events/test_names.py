"""Which node names a SQLite log accepts."""

import time
from contextlib import closing

import pytest
from helpers import free_address
from lamp import LAMP
from names_suite import NamesSuite, install, start

from kvratchet.events import LogError
from kvratchet.events.log.locations import open_log
from kvratchet.events.log.new_names import register_stream


@pytest.fixture
def location(tmp_path):
    return tmp_path / "n.db"


class TestSqlite(NamesSuite):
    pass


def test_ranks_of_one_node_share_a_log_but_not_with_that_node_before_it_had_ranks(location):
    install("n", location, rank=0, world_size=2)
    install("n", location, rank=1, world_size=2, leader=free_address())
    with pytest.raises(LogError, match="'n:0' or 'n:1'"):
        start("n", location)


def test_a_node_that_came_and_went_while_this_one_was_starting_is_another_node(location):
    incarnation = time.time_ns() // 1000
    install("quick", location)
    with closing(open_log(location, "write")) as log:
        register_stream(log, f"slow#{incarnation}", {LAMP.name})
        assert log.streams() == ["quick", "slow"]
