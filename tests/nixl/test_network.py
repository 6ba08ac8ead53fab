"""Where NIXL listens, and what it sends over TCP."""

import socket

import psutil
import pytest
from helpers import eventually
from remote import Remote, doctors, two_hosts

from kvratchet.runtime import Node
from kvratchet.transports import UnavailableError


@pytest.mark.parametrize("variables", [{}, {"UCX_TLS": "tcp"}, {"UCX_TLS": "all", "UCX_NET_DEVICES": "all"}], ids=str)
@pytest.mark.parametrize("ip", ["127.0.0.1", "10.9.0.1", "fd09::1"])
def test_it_listens_only_at_the_nodes_address_and_leaves_the_environment_as_it_was(ip, variables):
    address = f"tcp://[{ip}]:0" if ":" in ip else f"tcp://{ip}:0"
    with two_hosts() as (here, _), Remote(here.prefix_with_sysfs) as process:
        listening, left = process(
            f"import psutil; os.environ.update({variables})",
            f"node = Node('n', transport='nixl', listen={address!r}, insecure=True)",
            "([each.laddr.ip for each in psutil.net_connections() if each.status == 'LISTEN'],"
            " {name: value for name, value in os.environ.items() if name.startswith('UCX_')})",
        )
    assert listening == [ip, ip] and left == variables


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"secret": "of this test"}, "a node on loopback uses only the RDMA cards that.*option insecure"),
        ({"listen": "tcp://127.0.0.2:0"}, "only at the first address of a network interface"),
    ],
)
def test_it_refuses_to_listen_beyond_what_the_node_allows(options, message):
    with pytest.raises(UnavailableError, match=message):
        Node("n", transport="nixl", **options)
    assert not [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]


@pytest.mark.parametrize("devices", ["^lo", "^mlx5_0:1,lo"])
def test_it_does_not_listen_on_an_interface_that_the_user_has_ruled_out(monkeypatch, devices):
    monkeypatch.setenv("UCX_NET_DEVICES", devices)
    with pytest.raises(UnavailableError, match="UCX_NET_DEVICES rules out lo"):
        Node("n", transport="nixl")


def test_a_sender_gets_its_blocks_back_from_a_host_that_has_vanished_and_writes_to_it_again_when_it_returns():
    with two_hosts() as (here, there), Remote(here.prefix_with_sysfs) as p, Remote(there.prefix_with_sysfs) as d:
        p("from kvratchet.transports.nixl import paths; paths.UNACKNOWLEDGED_S = 1", "None")
        for number, process in enumerate((p, d), 1):
            process(
                "os.environ.update(UCX_TLS='tcp', UCX_LOG_FILE='stderr')",
                f"node = Node('n{number}', transport='nixl', listen='tcp://10.9.0.{number}:7100', insecure=True)",
                "pool = node.register('kv', np.zeros((65, 2**20), np.uint8))",
                "None",
            )
        p("node.sender(0, pool).send([0]); room = node.sender(1, pool)", "None")
        d(
            "node.receiver(0, pool, [0], source='tcp://10.9.0.1:7100').wait()",
            "room = node.receiver(1, pool, range(64), source='tcp://10.9.0.1:7100')",
            "None",
        )
        eventually(lambda: p("room.poll() is Status.WAITING_FOR_INPUT"))
        there.run("ip address flush dev v0")
        p("room.send(range(64))", "None")
        eventually(lambda: p("room.releasable"), 30)  # The kernel's own limit is a quarter of an hour.
        there.run("ip address add 10.9.0.2/24 dev v0")
        eventually(lambda: d("room.poll() is Status.FAILED"), 30)
        p("node.sender(2, pool).send([0])", "None")
        d("node.receiver(2, pool, [64], source='tcp://10.9.0.1:7100').wait(30)", "None")
        assert not d("room.releasable")  # The failed write is in doubt.


def test_blocks_go_over_tcp_only_if_the_user_has_named_it():
    """To UCX, processes that cannot read each other's memory are as good as on two hosts."""
    with two_hosts() as hosts:
        statuses, _, received = doctors(hosts, "nixl", "--insecure", UCX_TLS="^cma")
        assert statuses == [1, 1] and "name tcp in UCX_TLS" in received["detail"]
        statuses, _, received = doctors(hosts, "nixl", "--insecure", UCX_TLS="tcp")
        assert statuses == [0, 0] and (received["detail"], received["carried_by"]) == ("TCP on v0", ["IP on v0"])


def test_within_one_host_no_card_carries_the_blocks():
    with two_hosts() as hosts:
        statuses, _, received = doctors(hosts, "nixl", "--insecure")
    assert statuses == [0, 0] and (received["detail"], received["carried_by"]) == ("this host only", [])


def test_a_node_that_may_use_tcp_says_so(monkeypatch, caplog):
    monkeypatch.setenv("UCX_TLS", "tcp,cma")
    with Node("n", transport="nixl"):
        assert f"may write blocks over TCP on {socket.if_indextoname(1)}" in caplog.text
