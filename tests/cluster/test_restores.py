"""The database goes back to a backup, or loses everything, under each kind of node."""

from contextlib import ExitStack, suppress

import pytest
from helpers import eventually
from lamp import LAMP, Installed

from kvratchet.events import LogError
from kvratchet.runtime import Coordinator, Node, Timeouts, Worker

QUICK = Timeouts(heartbeat=0.1, resend=0.1, lease=1)
TABLES = ("streams", "batches", "snapshots")


class Database:
    def __init__(self, postgres, url):
        self.postgres, self.url = postgres, url

    def node(self, **options):
        return Node("n", log=self.url, log_gb=0.001, durable=True, machines=[LAMP], timeouts=QUICK, **options)

    def back_up(self):
        self.postgres.query("".join(f"CREATE TABLE old_{table} AS TABLE {table};" for table in TABLES), self.url)

    def restore(self, *, empty=False):
        statements = (f"DELETE FROM {t}; INSERT INTO {t} SELECT * FROM old_{t} WHERE {not empty};" for t in TABLES)
        self.postgres.query("".join(statements), self.url)


@pytest.fixture
def database(postgres, url):
    return Database(postgres, url)


@pytest.mark.parametrize("empty", [False, True], ids=["its tail", "everything"])
@pytest.mark.parametrize(
    "role", ["busy leader", "idle leader", "closing leader", "standby with a tail", "standby with a snapshot"]
)
def test_nobody_goes_on_from_what_was_lost_and_a_new_node_can_write(database, role, empty):
    with ExitStack() as nodes:
        leader = nodes.enter_context(database.node())
        leader.submit(LAMP, "kept", Installed(1))
        database.back_up()
        for number in range(400):  # These are enough for a snapshot when the node closes.
            leader.submit(LAMP, f"lost-{number}", Installed(1))
        if role == "standby with a snapshot":
            leader.close()
            leader = nodes.enter_context(database.node())
        if "standby" in role:
            standby = nodes.enter_context(database.node(standby=True))
            eventually(lambda: standby.get(LAMP, "lost-399"))
        database.restore(empty=empty)

        if role == "busy leader":
            with pytest.raises((LogError, RuntimeError)):
                leader.submit(LAMP, "after", Installed(1))
        if "standby" in role:
            with pytest.raises(LogError, match="has lost records of n"):
                standby.wait_leading(10)
        assert role == "closing leader" or leader.wait_deposed(10)

    with database.node() as node:
        assert (node.get(LAMP, "kept") is None, node.get(LAMP, "lost-0")) == (empty, None)
        assert node.submit(LAMP, "new", Installed(1)).verdict == "applied"


def test_workers_depose_a_leader_whose_epoch_they_know_and_serve_the_next(database):
    def serves(node):
        request = Coordinator(node).submit(node.address, prompt_tokens=1, output_tokens=1)
        eventually(lambda: [job.finish() for job in worker.changes() if job.active])
        return request.wait(10) == b""

    with Node("w", timeouts=QUICK) as engine:
        with database.node() as first:
            worker = Worker(engine, "union", coordinator=first.address)  # Each successor sends it the new address.
            assert serves(first)
        database.back_up()
        with database.node() as second:
            assert serves(second)
        database.restore()
        with database.node() as same_epoch:
            with suppress(RuntimeError):
                Coordinator(same_epoch)
            assert same_epoch.wait_deposed(10)
        with database.node() as later:
            assert serves(later)
