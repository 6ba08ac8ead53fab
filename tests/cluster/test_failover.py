"""Nine hosts, each a network namespace: two coordinators, four workers, a router, etcd and PostgreSQL.

All times are the defaults. Each test prints how long its fault was felt.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

import pytest
from helpers import eventually, kvratchet
from remote import Remote, hosts_on_a_switch
from servers import DIES_WITH_US, Etcd, Postgres

from kvratchet.events import read_log
from kvratchet.runtime import Timeouts

LEASE_S = Timeouts().lease
COORDINATORS, WORKERS = ("a", "b"), ("prefill-0", "prefill-1", "decode-0", "decode-1")
SLOW_S = 2


class Cluster:
    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        self.hosts = stack.enter_context(hosts_on_a_switch(*COORDINATORS, *WORKERS, "router", "etcd", "postgres"))
        self.etcd = stack.enter_context(Etcd(self.hosts["etcd"]))
        self.postgres = stack.enter_context(Postgres(self.hosts["postgres"]))
        self.coordinators = {}
        for name in COORDINATORS:
            self.start_coordinator(name)
        self.workers = [self.start(name, f"engine = roles.Engine(node, {name[:-2]!r})") for name in WORKERS]
        self.router = self.start("router", "load = roles.Load(node)")

    def start_coordinator(self, name):
        host = self.hosts[name]
        command = [*host.prefix, *DIES_WITH_US, sys.executable, "-m", "kvratchet.cli", "coordinator", "--standby"]
        command += ["--listen", f"tcp://{host.ip}:7100", "--log", self.postgres.url, "--discovery", self.etcd.url]
        with open(self.folder / f"{name}.txt", "w") as output:
            process = subprocess.Popen(
                command, stdout=output, stderr=output, env=os.environ | {"KVRATCHET_SECRET": "s"}
            )
        self.stack.callback(lambda: (process.kill(), process.wait()))
        self.coordinators[name] = process

    def start(self, name, role):
        host = self.hosts[name]
        remote = self.stack.enter_context(Remote(host.prefix))
        options = f"listen='tcp://{host.ip}:0', secret='s', discovery={self.etcd.url!r}, log='{self.folder}/{name}.db'"
        remote(f"sys.path.append('{Path(__file__).parent}'); import roles; node = Node({name!r}, {options})", role, "0")
        return remote

    def roles(self):
        """Return the role that each coordinator printed last."""
        said = {name: (self.folder / f"{name}.txt").read_text().splitlines() for name in COORDINATORS}
        roles = ("coordinator stands by", "coordinator leads")
        return {name: next((line for line in lines[::-1] if line in roles), None) for name, lines in said.items()}

    def leader(self):
        [(holder,)] = self.postgres.query("SELECT holder FROM streams")
        return next(name for name in COORDINATORS if f"//{self.hosts[name].ip}:" in holder)

    def wait_whole(self):
        eventually(lambda: Counter(self.roles().values()) == {"coordinator stands by": 1, "coordinator leads": 1}, 60)
        eventually(lambda: self.router("sum(worker.serving for worker in load.router.workers(30))") == 4, 60)
        assert self.roles()[self.leader()] == "coordinator leads"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("cluster"))


# Each fault is a generator. The clock starts at its `yield`, and the code after that ends the fault.


def kill_the_leader(cluster):
    cluster.coordinators[leader := cluster.leader()].kill()
    yield
    cluster.start_coordinator(leader)


def freeze_the_leader(cluster):
    (process := cluster.coordinators[cluster.leader()]).send_signal(signal.SIGSTOP)
    yield
    process.send_signal(signal.SIGCONT)


def partition_the_leader(cluster):
    (host := cluster.hosts[cluster.leader()]).cut_off()
    yield
    host.reconnect()


def partition_a_worker(cluster):
    cluster.hosts["prefill-0"].cut_off()
    yield
    cluster.hosts["prefill-0"].reconnect()


def restart_etcd(cluster):
    cluster.etcd.stop()
    time.sleep(LEASE_S + 1)
    cluster.etcd.start()
    yield


def restart_postgres(cluster):
    cluster.postgres.stop()
    time.sleep(LEASE_S + 1)
    cluster.postgres.start()
    yield


OF_THE_LEADER = (kill_the_leader, freeze_the_leader, partition_the_leader)


@pytest.mark.parametrize("fault", [*OF_THE_LEADER, partition_a_worker, restart_etcd, restart_postgres])
def test_service_comes_back_whole(cluster, fault):
    cluster.wait_whole()
    router, leader = cluster.router, cluster.leader()
    router("load.is_on = True", "0")
    time.sleep(2)
    next(steps := fault(cluster))
    began_at = router("node.now()")
    time.sleep(LEASE_S + 3)
    next(steps, None)
    cluster.wait_whole()
    time.sleep(2)
    router("load.is_on = False", "time.sleep(0.2)")
    eventually(lambda: router("load.has_ended()"), 30)
    outcomes = router("[receipt.outcome for _, receipt in load.receipts]")
    requests = router("load.take()")

    slow = [ended_at for _, submitted_at, ended_at, _ in requests if ended_at - submitted_at > SLOW_S]
    felt_s = max(slow, default=began_at) - began_at
    print(f"{fault.__name__}: {len(requests)} requests, and the last slow one ended after {felt_s:.1f} s")
    assert len(requests) > 100 and {verdict for *_, verdict in requests} == {"True"}
    assert felt_s <= LEASE_S + 2
    assert bool(slow) == (fault is not restart_etcd), "only an outage of etcd should go unnoticed"
    assert (cluster.leader() != leader) == (fault in OF_THE_LEADER)
    assert set(outcomes) <= {"applied", "repeat"}
    eventually(lambda: not router("sum(w.tokens + w.kv + w.requests for w in load.router.workers())"))
    for worker in cluster.workers:
        eventually(lambda worker=worker: worker("engine.allocator.available == roles.BLOCKS"))
    check_the_log(cluster, [id for id, *_ in requests])
    assert router("node.discovered()['coordinator']") == f"tcp://{cluster.hosts[cluster.leader()].ip}:7100"


def check_the_log(cluster, ids):
    theirs = [record for path in cluster.folder.glob("*.db") for record in read_log(path)]
    records = list(read_log(cluster.postgres.local_url))
    writers = [writer for writer, _ in groupby(record.node for record in records)]
    assert len(writers) == len(set(writers)), "a leader wrote after its successor"
    assert json.loads(kvratchet("replay", cluster.postgres.local_url, "--json").stdout)["mismatches"] == 0

    acted_on = {record.cause for record in theirs if record.cause and record.cause[0].startswith("coordinator#")}
    assert acted_on
    for writer, seq in acted_on:
        assert writers.index(records[seq - 1].node) <= writers.index(writer), f"{writer}'s record {seq} is lost"

    applied = [record for record in records if record.verdict == "applied"]
    done = Counter(r.key.partition("/")[0] for r in applied if r.machine == "request" and r.event["@"] == "AttemptDone")
    calls = Counter((r.key, r.event["@"]) for r in applied if r.event["@"] in ("Release", "Complete"))
    assert {done[id] for id in ids} == set(calls.values()) == {1}
