import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import anyio
import pytest
from helpers import eventually, kvratchet
from lamp import LAMP, Installed
from remote import Remote
from servers import Postgres
from store_suite import StoreSuite, batch

from kvratchet.events import LogError, read_log
from kvratchet.events.log import postgres_session
from kvratchet.events.log.locations import open_log
from kvratchet.events.log.store import DeposedError
from kvratchet.fsm import NEW, NO_DEADLINE, Machine, State, edge
from kvratchet.runtime import Node, Timeouts

QUICK = Timeouts(lease=0.5)


class TestPostgres(StoreSuite):
    SET_FORMAT = "UPDATE kvratchet_format SET version = {}"

    @pytest.fixture
    def location(self, url):
        return url

    @pytest.fixture
    def change(self, postgres, url):
        return partial(postgres.query, url=url)


def writer(url):
    return closing(open_log(url, "durable"))


def standby(url, **options):
    return Node("n", **{"log": url, "standby": True, "machines": [LAMP], "timeouts": QUICK} | options)


def test_one_row_elects_and_fences(url):
    with writer(url) as first, writer(url) as second, writer(url) as unleased:
        assert first.acquire("a", "first", 0.5) == 0 < second.acquire("a", "second", 0.5) <= 0.5
        time.sleep(0.6)
        first.append([batch(1, 3)])  # The lease has run out, but nobody has taken it.
        assert second.acquire("a", "second", 0.5) > 0
        eventually(lambda: second.acquire("a", "second", 60) == 0)
        writes = [first.renew, partial(first.add_snapshot, "a", 2, b"", 0), partial(first.append, [batch(3, 4)])]
        for write in (*writes, partial(unleased.append, [batch(3, 4)])):
            with pytest.raises(DeposedError, match="another node named a writes to it: second"):
                write()
        first.close()
        assert (first.epoch, second.epoch, second.end("a"), second.snapshots("a")) == (1, 2, 2, [])
        assert second.has_writer("a")


def test_of_many_that_start_together_one_wins(url):
    def run(number):
        log = open_log(url, "durable")
        return log, log.acquire("a", f"node-{number}", 60)

    with ThreadPoolExecutor(8) as pool:
        logs, left_s = zip(*pool.map(run, range(8)), strict=True)
    for log in logs:
        log.close()
    assert left_s.count(0) == 1


def test_a_batch_whose_answer_was_lost_is_stored_once(url):
    with writer(url) as log:
        log.acquire("a", "first", 60)
        for rows in ([batch(1, 3)], [batch(3, 4), batch(4, 6)]):
            log.append(rows)
            log.append(rows)
    assert [record.seq for record in read_log(url)] == [1, 2, 3, 4, 5]


def test_a_database_that_has_lost_the_tail_takes_nothing_after_the_gap(postgres, url):
    with writer(url) as log:
        log.acquire("a", "first", 60)
        log.append([batch(1, 3), batch(3, 5)])
        postgres.query("DELETE FROM batches WHERE first_seq = 3; UPDATE streams SET last_seq = 2", url)
        with pytest.raises(DeposedError, match="has lost what a wrote after record 2"):
            log.append([batch(5, 6)])


def test_an_epoch_that_is_given_out_again_does_not_revive_its_first_holder(postgres, url):
    with writer(url) as first, writer(url) as second:
        first.acquire("a", "first", 60)
        assert second.acquire("a", "second", 60) > 0
        postgres.query("TRUNCATE streams", url)
        assert second.acquire("a", "second", 60) == 0 and first.epoch == second.epoch
        for write in (first.renew, partial(first.append, [batch(1, 3)])):
            with pytest.raises(DeposedError, match="writes to it: second"):
                write()
        first.close()
        second.append([batch(1, 3)])


def test_a_writer_frozen_in_a_transaction_blocks_nobody_past_its_lease(url):
    with writer(url) as frozen, writer(url) as successor:
        frozen.acquire("a", "frozen", 0.5)
        frozen._session.rows("BEGIN")
        frozen.append([batch(1, 3)])
        eventually(lambda: successor.acquire("a", "successor", 60) == 0)
        successor.append([batch(1, 2)])
    assert len(list(read_log(url))) == 1


def test_a_server_that_hangs_is_an_error_and_not_a_hang(postgres, url, monkeypatch):
    monkeypatch.setattr(postgres_session, "ANSWER_S", 0.3)
    with writer(url) as log:
        [(backend,)] = log._rows("SELECT pg_backend_pid()")
        os.kill(backend, signal.SIGSTOP)
        try:
            with pytest.raises(LogError, match="timeout expired"):
                log.append([batch(1, 3)])
        finally:
            os.kill(backend, signal.SIGCONT)
        log.append([batch(1, 3)])
    assert len(list(read_log(url))) == 2


def test_errors_name_the_cause_and_never_the_password(postgres):
    postgres.query("CREATE SCHEMA mine; CREATE TABLE mine.streams (x int)")
    causes = {
        postgres.url.replace("w0rd", "w0rd2"): "password authentication failed",
        postgres.url + "x": "does not exist",
        postgres.url + "?schema=mine": "already exists",
    }
    for url, cause in causes.items():
        with pytest.raises(LogError, match=cause) as raised:
            Node("n", log=url)
        assert "w0rd" not in str(raised.value)


def test_two_logs_whose_urls_differ_only_after_the_password_are_both_shown(postgres):
    urls = [f"{postgres.local_url}&password=unused&schema=twin{number}" for number in (1, 2)]
    for url in urls:
        with Node("n", log=url, durable=True, machines=[LAMP]) as node:
            for key in "abc":
                node.submit(LAMP, key, Installed(1))
    assert kvratchet("records", *urls).stdout.count("Installed") == 6


def test_a_schemas_name_stays_text(postgres):
    url = postgres.url + "?schema=a%22%3B%20DROP%20%3F%25s&application_name=x"
    with Node("n", log=url, machines=[LAMP]) as node:
        node.submit(LAMP, "k", Installed(1))
    assert len(list(read_log(url))) == 1
    assert postgres.query("""SELECT 1 FROM pg_namespace WHERE nspname = 'a"; DROP ?%s'""")


def test_the_leader_keeps_its_lease_through_an_outage_that_outlasts_it():
    options = {"timeouts": Timeouts(lease=1.5)}
    with Postgres() as server, standby(server.url, **options) as leader:
        leader.wait_leading(10)
        with standby(server.url, **options) as other:
            server.stop()
            with pytest.raises(LogError, match="not stored yet"):
                leader.submit(LAMP, "k", Installed(1))
            time.sleep(2)
            server.start()
            eventually(lambda: other.get(LAMP, "k"))
            assert not leader.wait_deposed(2)


def test_a_standby_follows_and_takes_over_when_the_leader_closes(url):
    with standby(url, timeouts=Timeouts(lease=600)) as leader:
        leader.wait_leading(10)
        leader.submit(LAMP, "k", Installed(40))
        other = standby(url)
        assert eventually(lambda: other.get(LAMP, "k")) == leader.get(LAMP, "k")
        with pytest.raises(RuntimeError, match="is a standby"):
            other.submit(LAMP, "l", Installed(1))
        with pytest.raises(TimeoutError):
            other.wait_leading(0.5)
    with other:
        anyio.run(other.wait_leading_async, 10)
        other.submit(LAMP, "l", Installed(1))
        assert not anyio.run(other.wait_deposed_async, 0)


def test_a_standby_that_retention_has_overtaken_starts_from_a_snapshot(url):
    with Node("n", log=url, log_gb=0.0001, durable=True, machines=[LAMP]) as leader, standby(url) as other:
        leader.submit(LAMP, "first", Installed(1))
        eventually(lambda: other.get(LAMP, "first"))
        with other._host.lock:
            for watts in range(1, 3000):
                leader.submit(LAMP, f"k{watts % 100}", Installed(watts))
            leader.submit(LAMP, "last", Installed(1))
        leader.close()
        other.wait_leading(10)
        assert other._host.engine.store(LAMP).snapshot() == leader._host.engine.store(LAMP).snapshot()


@pytest.mark.parametrize("records", [1, 3000], ids=["by its records", "by its snapshot"])
def test_a_standby_with_other_machines_says_so_and_never_leads(url, records):
    states = [State("boxed", rank=0, deadline=NO_DEADLINE, waits_for="nothing")]
    changed = Machine(LAMP.name, states=states, edges=[edge(NEW, Installed, "boxed")])
    with Node("n", log=url, log_gb=0.0001, durable=True, machines=[LAMP]) as node:
        for watts in range(1, records + 1):
            node.submit(LAMP, f"k{watts % 100}", Installed(watts))
    with standby(url, machines=[changed]) as other, pytest.raises(LogError, match=r"not fit machine|other code of"):
        other.wait_leading(10)


@pytest.mark.parametrize("durable", [True, False])
def test_a_frozen_node_is_replaced_and_learns_of_it(url, durable):
    with Remote() as frozen:
        frozen(f"node = Node('n', log={url!r}, durable={durable}, timeouts=Timeouts(lease=0.5))", "None")
        frozen.process.send_signal(signal.SIGSTOP)
        time.sleep(0.2)
        with Node("n", log=url):
            frozen.process.send_signal(signal.SIGCONT)
            assert frozen("node.wait_deposed(10)")
        refusal = (
            "try: Coordinator(node).submit(1, prompt_tokens=1, output_tokens=1)",
            "except Exception as e: why = str(e)",
        )
        assert "another node named n" in frozen(*refusal, "why")
        assert frozen("node.close()", "True")


def test_a_standby_needs_a_shared_log(tmp_path):
    with pytest.raises(ValueError, match="postgresql://"):
        Node("n", log=tmp_path / "n.db", standby=True)
