import base64
import shutil
import signal
import subprocess
import threading
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from helpers import eventually, filled
from remote import Remote
from servers import Etcd

from kvratchet.runtime import BarrierLeader, BarrierMember, Coordinator, Node, Router, Timeouts, TransferError, Worker
from kvratchet.transports.discovery.etcd_client import EtcdClient

# Re-sends are slow here, so a test times out if a message waits for one and not for the name to appear.
TIMEOUTS = Timeouts(lease=2, resend=60)


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda name, url, **options: stack.enter_context(Node(name, discovery=url, timeouts=TIMEOUTS, **options))


def ask(etcd, path, **body):
    body = {name: base64.b64encode(v).decode() if isinstance(v, bytes) else v for name, v in body.items()}
    return httpx.post(f"http://{etcd.endpoint}/v3/{path}", json=body, trust_env=False).raise_for_status().json()


def sees(node, *others):
    return eventually(lambda: node.discovered() == {other.name: other.address for other in others}, 20)


def test_rooms_barriers_workers_and_routers_find_what_starts_after_them(etcd, start):
    decode, front = start("decode", etcd.url), start("front", etcd.url)
    memory = np.zeros_like(filled())
    room = decode.receiver(1, decode.register("kv", memory), [3], source="prefill")
    member = BarrierMember(decode, "start", leader="prefill")
    worker, router = Worker(decode, "union", coordinator="boss"), Router(front, coordinator="boss")

    prefill = start("prefill", etcd.url)
    prefill.sender(1, prefill.register("kv", filled())).send([5])
    BarrierLeader(prefill, "start", ["decode"]).release("go")
    member.arrive()
    room.wait(10)
    assert (memory[3] == filled()[5]).all() and member.wait(10) == "go"

    Coordinator(start("boss", etcd.url))
    worker.wait_registered(10)
    assert [listed.name for listed in router.workers()] == ["decode"]


def test_ranks_find_their_leader_and_only_that_is_listed(etcd, start):
    ranks = [start("prefill", etcd.url, rank=rank, world_size=2) for rank in (1, 0)]
    decode = start("decode", etcd.url)
    sees(decode, decode, ranks[1])
    eventually(lambda: len(ranks[1]._rooms._ranks._ranks) == 2)


def test_a_name_goes_with_a_close_or_with_its_lease_and_the_newest_has_it(etcd, start):
    watcher = start("watcher", etcd.url)
    with Remote() as killed:
        killed(f"node = Node('p', discovery={etcd.url!r}, timeouts=Timeouts(lease=3))", "None")
        eventually(lambda: "p" in watcher.discovered())
    with Node("p", discovery=etcd.url, timeouts=Timeouts(lease=600)) as successor:
        sees(watcher, watcher, successor)
    sees(watcher, watcher)


@pytest.mark.parametrize("is_wiped", [False, True], ids=["restarted", "wiped"])
def test_an_outage_stops_no_transfer_and_everyone_catches_up(etcd, start, is_wiped):
    prefill, decode, gone = (start(name, etcd.url) for name in ("prefill", "decode", "gone"))
    sees(decode, prefill, decode, gone)
    etcd.stop()
    prefill.sender(1, prefill.register("kv", filled())).send([5])
    decode.receiver(1, decode.register("kv", filled()), [3], source="prefill").wait(10)
    gone.close()
    late = start("late", etcd.url)
    if is_wiped:
        shutil.rmtree(etcd.folder / "data")
    etcd.start()
    for node in (decode, late):
        sees(node, prefill, decode, late)


def test_a_lease_that_ran_out_and_a_key_that_was_deleted_come_back(etcd, start):
    watcher = start("watcher", etcd.url)
    with Remote() as frozen:
        frozen(f"node = Node('p', discovery={etcd.url!r}, timeouts=Timeouts(lease=2))", "None")
        for how, is_listed in ((signal.SIGCONT, True), (signal.SIGSTOP, False), (signal.SIGCONT, True)):
            frozen.process.send_signal(how)
            eventually(lambda is_listed=is_listed: ("p" in watcher.discovered()) == is_listed)
    assert ask(etcd, "kv/deleterange", key=b"kvratchet/watcher/", range_end=b"kvratchet/watcher0")["deleted"] == "1"
    eventually(lambda: ask(etcd, "kv/range", key=b"kvratchet/watcher/", range_end=b"kvratchet/watcher0").get("kvs"))


def test_a_watch_from_a_compacted_revision_catches_up(etcd, start, monkeypatch):
    stream, cancelled = EtcdClient.stream, []

    def overtaken(gateway, *arguments):
        if not cancelled:
            ask(etcd, "kv/put", key=b"kvratchet/p/1", value=b'{"name": "p", "incarnation": 1, "address": "tcp://p:1"}')
            for _ in range(2):
                revision = ask(etcd, "kv/put", key=b"other", value=b"x")["header"]["revision"]
            ask(etcd, "kv/compaction", revision=revision, physical=True)
        for line in stream(gateway, *arguments):
            cancelled.extend([line] * line.result.canceled)
            yield line

    monkeypatch.setattr(EtcdClient, "stream", overtaken)
    watcher = start("watcher", etcd.url)
    assert eventually(lambda: watcher.discovered().get("p")) == "tcp://p:1" and cancelled
    start("later", etcd.url)
    eventually(lambda: "later" in watcher.discovered())


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_another_endpoint_takes_the_place_of_one_that_is_lost(how):
    members = [Etcd() for _ in range(3)]
    with ExitStack() as stack:
        for member in members:
            member.members = members
            member.start(wait=False)
            stack.push(member)
        for member in members:
            member.wait_ready()
        url = f"etcd://{','.join(member.endpoint for member in members)}/mine"
        watcher = stack.enter_context(Node("watcher", discovery=url))
        sees(watcher, watcher)
        members[0].process.send_signal(how)
        sees(watcher, watcher, stack.enter_context(Node("late", discovery=url)))


def test_tls_both_ways(tmp_path, start, caplog):
    def openssl(*arguments):
        new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-days", "2"]
        subprocess.run(["openssl", "req", "-x509", *new_key, *arguments], cwd=tmp_path, check=True, capture_output=True)

    openssl("-subj", "/O=authority", "-keyout", "ca.key", "-out", "ca.pem")
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1"]
    openssl("-subj", "/O=member", "-keyout", "key.pem", "-out", "cert.pem", *signed)
    with Etcd(certificates=tmp_path) as etcd:
        ca, pair = f"ca={tmp_path}/ca.pem", f"cert={tmp_path}/cert.pem&key={tmp_path}/key.pem"
        doubting, unknown, first, second = (
            start(f"node-{number}", f"etcd+tls://{etcd.endpoint}?{query}")
            for number, query in enumerate([pair, ca, f"{ca}&{pair}", f"{ca}&{pair}"])
        )
        sees(first, first, second)
        eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
        assert doubting.discovered() == unknown.discovered() == {}


def test_a_login_is_used_and_not_shown(etcd, start, caplog):
    ask(etcd, "auth/user/add", name="root", password="p@ss")
    ask(etcd, "auth/role/add", name="root")
    ask(etcd, "auth/user/grant", user="root", role="root")
    ask(etcd, "auth/enable")
    wrong, right = (start(name, f"etcd://root:p%40{name}@{etcd.endpoint}") for name in ("zz", "ss"))
    sees(right, right)
    etcd.stop()
    etcd.start()  # A restart makes etcd forget its tokens.
    sees(right, right, start("late", f"etcd://root:p%40ss@{etcd.endpoint}"))
    assert "authentication failed" in caplog.text and "40zz" not in caplog.text and not wrong.discovered()


def test_prefixes_keep_clusters_apart_and_junk_is_passed_over(etcd, start):
    for value in (b"\xff", b"[" * 100_000, b'{"name": "junk", "incarnation": 1, "address": "nowhere"}'):
        ask(etcd, "kv/put", key=b"a/junk/%d" % len(value), value=value)
    outer, inner, beside = (start(f"node-{len(prefix)}", f"{etcd.url}/{prefix}") for prefix in ("a", "a/b", "ab"))
    for node in (inner, beside, outer):
        sees(node, node)


def test_another_secret_fails_a_room_by_name_at_once(etcd, start):
    start("prefill", etcd.url, secret="one")
    decode = start("decode", etcd.url, secret="another")
    with pytest.raises(TransferError, match="secret"):
        decode.receiver(1, decode.register("kv", filled()), [3], source="prefill").wait(20)


def test_closing_leaves_no_thread(etcd):
    before = threading.active_count()
    with Node("n", discovery=etcd.url) as node:
        sees(node, node)
    Node("n", discovery=etcd.url).close()
    assert threading.active_count() == before
