"""The database itself fails over, to a streaming replica."""

from contextlib import ExitStack

import pytest
from helpers import eventually
from lamp import LAMP, Installed
from servers import Postgres

from kvratchet.events import LogError, read_log
from kvratchet.runtime import Coordinator, Node, Router, Timeouts, Worker

QUICK = Timeouts(heartbeat=0.1, resend=0.1, lease=2)


@pytest.fixture
def primary():
    with Postgres() as server:
        yield server


@pytest.fixture
def replica(primary):
    with Postgres(replica_of=primary) as server:
        yield server


def url_of(*servers):
    return f"postgresql://kv:p%40ss%2Fw0rd@{','.join(f'{server.ip}:{server.port}' for server in servers)}/postgres"


def node_on(*servers, **options):
    return Node("n", log=url_of(*servers), durable=True, machines=[LAMP], timeouts=QUICK, **options)


def make_synchronous(primary):
    primary.query("ALTER SYSTEM SET synchronous_standby_names = '*'")
    primary.query("SELECT pg_reload_conf()")
    eventually(lambda: primary.query("SELECT sync_state FROM pg_stat_replication") == [("sync",)])


def lamps(url):
    return [record.key for record in read_log(url) if record.machine == LAMP.name]


def test_a_writer_passes_over_a_replica_and_a_reader_can_use_it(primary, replica):
    with node_on(replica, primary) as node:
        node.submit(LAMP, "first", Installed(1))
    eventually(lambda: replica.query("SELECT to_regclass('batches')") != [(None,)] and lamps(replica.url) == ["first"])
    with pytest.raises(LogError, match="read-only"):
        node_on(replica)


def test_requests_go_on_through_the_promotion_of_a_synchronous_replica(primary, replica):
    make_synchronous(primary)
    with ExitStack() as stack:
        leader = stack.enter_context(node_on(primary, replica))
        Coordinator(leader)
        worker = Worker(stack.enter_context(Node("w", timeouts=QUICK)), "union", coordinator=leader.address)
        router = Router(stack.enter_context(Node("r", timeouts=QUICK)), coordinator=leader.address)
        before = router.submit("before", prompt_tokens=1, output_tokens=1)
        [job] = worker.changes(timeout=10)
        leader.submit(LAMP, "acknowledged", Installed(1))

        primary.stop()
        job.finish(b"before")
        meanwhile = router.submit("meanwhile", prompt_tokens=1, output_tokens=1)
        replica.query("SELECT pg_promote()")

        eventually(lambda: [job.finish(b"meanwhile") for job in worker.changes() if job.active])
        assert [(request.wait(10), request.attempts) for request in (before, meanwhile)] == [
            (b"before", 1),
            (b"meanwhile", 1),
        ]
    assert lamps(replica.url) == ["acknowledged"]


def test_the_promotion_of_a_replica_that_lags_deposes_the_writer(primary, replica):
    with node_on(primary, replica) as node:
        node.submit(LAMP, "kept", Installed(1))
        eventually(lambda: replica.query("SELECT to_regclass('batches')") != [(None,)] and lamps(replica.url))
        replica.stop()
        node.submit(LAMP, "lost", Installed(1))
        primary.stop()
        replica.start()
        replica.query("SELECT pg_promote()")
        assert node.wait_deposed(10)
    with node_on(primary, replica) as node:
        node.submit(LAMP, "new", Installed(1))
    assert lamps(replica.url) == ["kept", "new"]
