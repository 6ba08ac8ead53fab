"""Choosing a transport and its port, and the errors that say why one cannot work."""

import json
import sys
from ipaddress import IPv6Address

import numpy as np
import pytest

from kvratchet.cli import main
from kvratchet.events import read_log
from kvratchet.runtime import Node, QuarantineError, TransferError
from kvratchet.transports import MooncakeTransport, RdmaTransport, Transport, UnavailableError, devices
from kvratchet.transports.address import Site
from kvratchet.transports.nixl.paths import choose_paths
from kvratchet.transports.tcp import TcpTransport

ROCE = [("IB/RoCE v1", "fe80::1"), ("RoCE v2", "fe80::1"), ("IB/RoCE v1", "::ffff:10.0.0.1")]


@pytest.fixture(autouse=True)
def add_port(tmp_path, monkeypatch):
    """Fake a host with no RDMA library and no ports. Return a function that adds a port to its sysfs."""

    def add(device, gids, link="Ethernet", state="4: ACTIVE"):
        files = {
            "state": state,
            "rate": "100 Gb/sec (4X EDR)",
            "link_layer": link,
            f"gids/{len(gids)}": IPv6Address("fe80::").exploded,
        }
        for index, (kind, gid) in enumerate(gids):
            files |= {f"gids/{index}": IPv6Address(gid).exploded, f"gid_attrs/types/{index}": kind}
        for name, text in files.items():
            (path := tmp_path / device / "ports/1" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    monkeypatch.setattr(devices, "SYSFS", tmp_path)
    for library in ("pyverbs", "mooncake", "nixl", "nixl._bindings"):
        monkeypatch.setitem(sys.modules, library, None)
    return add


def test_the_port_with_the_nodes_address_is_chosen_and_else_the_most_routable(add_port):
    add_port("mlx5_0", [*ROCE, ("RoCE v2", "::ffff:10.0.0.1")])
    add_port("mlx5_1", [*ROCE, ("RoCE v2", "::ffff:10.0.1.1")])
    add_port("mlx5_2", [("RoCE v2", "::ffff:10.0.2.1")], state="1: DOWN")
    assert str(devices.choose_port("10.0.1.1")) == "mlx5_1 port 1, GID 3 (RoCE v2, 10.0.1.1)"
    assert devices.choose_port("10.0.2.1")[:3] == ("mlx5_0", 1, 3)
    add_port("mlx5_3", [("IB/RoCE v1", "fe80::7")], link="InfiniBand")
    assert devices.choose_port("127.0.0.1").kind == "RoCE v2", "it is the kind with the most cards"
    add_port("mlx5_4", [("IB/RoCE v1", "fe80::8")], link="InfiniBand")
    assert str(devices.choose_port("127.0.0.1")) == "mlx5_3 port 1, GID 0 (InfiniBand, fe80::7)"
    assert devices.choose_port("10.0.1.1").device == "mlx5_1"
    add_port("mlx5_5", [("IB/RoCE v1", "fe80::9")], link="InfiniBand")
    assert devices.choose_port("10.0.1.1").kind == "InfiniBand", "nodes with GPUs take that kind too"
    assert devices.choose_port("10.0.1.1", "mlx5_0", gid_index=0)[:3] == ("mlx5_0", 1, 0)


@pytest.mark.parametrize(
    ("transport", "message"),
    [
        (RdmaTransport(device="mlx5_9"), r"no active RDMA port has device='mlx5_9'; there is mlx5_0 port 1, GID 0 \("),
        (RdmaTransport(gid_index=3), "no active RDMA port has gid_index=3"),
        (RdmaTransport(), "^pyverbs cannot be imported.*python3-pyverbs"),
        (MooncakeTransport(devices=["mlx5_9"]), "'mlx5_9' is not an active RDMA device; there is mlx5_0"),
        (MooncakeTransport(), "turn on option insecure.*; and Mooncake cannot be imported.*pip install"),
    ],
)
def test_a_node_says_what_its_transport_lacks(add_port, transport, message):
    add_port("mlx5_0", ROCE)
    with pytest.raises(UnavailableError, match=message):
        Node("p", transport=transport)


@pytest.mark.parametrize("name", ["rdma", "mooncake"])
def test_nothing_falls_back_to_tcp_without_an_active_port(add_port, name):
    with pytest.raises(UnavailableError, match="has no RDMA device: load its card's driver"):
        Node("p", transport=name, insecure=True)
    add_port("mlx5_0", ROCE, state="1: DOWN")
    with pytest.raises(UnavailableError, match="mlx5_0 port 1 is DOWN"):
        Node("p", transport=name, insecure=True)


@pytest.mark.parametrize(
    ("ip", "wanted", "cards"),
    [
        ("10.0.0.1", "", "mlx5_0:1,mlx5_1:1"),
        ("0.0.0.0", "all", "mlx5_0:1,mlx5_1:1"),
        ("10.0.0.1", "^mlx5_0:1", "mlx5_1:1"),
        ("10.0.0.1", "mlx5_1,lo", "mlx5_1:1"),
        ("127.0.0.1", "mlx5_0:1", "mlx5_0:1"),
    ],
)
def test_nixl_with_cards_is_given_no_interface_to_listen_on(add_port, monkeypatch, ip, wanted, cards):
    for device, state in (("mlx5_0", "4: ACTIVE"), ("mlx5_1", "4: ACTIVE"), ("mlx5_2", "1: DOWN")):
        add_port(device, ROCE, state=state)
    monkeypatch.setenv("UCX_TLS", "all")
    monkeypatch.setenv("UCX_NET_DEVICES", wanted)
    assert choose_paths(Site(ip, key=b"key")).settings() == {"NET_DEVICES": cards}


def test_nixl_refuses_a_card_that_is_down_and_tcp_that_would_get_round_the_secret(add_port, monkeypatch):
    add_port("mlx5_0", ROCE)
    add_port("mlx5_2", ROCE, state="1: DOWN")
    monkeypatch.setenv("UCX_TLS", "rc,tcp")
    with pytest.raises(UnavailableError, match=r"UCX_TLS names tcp.*option insecure"):
        choose_paths(Site("10.0.0.1", key=b"key"))
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_2:1")
    with pytest.raises(UnavailableError, match="'mlx5_2:1', which is no active RDMA port; there is mlx5_0:1"):
        choose_paths(Site("10.0.0.1", insecure=True))


def test_a_class_or_an_instance_in_use_is_refused_as_a_transport():
    with pytest.raises(TypeError, match="an instance of a subclass of Transport"):
        Node("p", transport=TcpTransport)
    with Node("p", transport=(shared := TcpTransport())), pytest.raises(ValueError, match="make one for each"):
        Node("d", transport=shared)


def test_doctor_says_what_works_and_fails_only_for_a_transport_that_was_named(capsys):
    assert main(["doctor"]) == 0
    mooncake, nixl, rdma, tcp = capsys.readouterr().out.splitlines()
    assert "option insecure" in mooncake and "does not work: this host has no RDMA device" in rdma
    assert "pip install 'kvratchet[nixl]'" in nixl
    assert tcp.split() == ["tcp", "works"]
    assert main(["doctor", "tcp", "rdma", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["transports"]
    assert {name: finding["works"] for name, finding in found.items()} == {"tcp": True, "rdma": False}


class BrokenTransport(Transport):
    """Fails every write."""

    name = "broken"

    def start(self, site, listener):
        self.listener = listener

    def grant(self, ticket, targets):
        return b""

    def write(self, order):
        self.listener.failed(order, "no carrier", in_doubt=True)

    def close(self):
        pass


def test_doctor_reports_why_a_write_failed(monkeypatch, capsys):
    monkeypatch.setattr("kvratchet.cli.doctor.load_transport", lambda _: BrokenTransport())
    assert main(["doctor", "tcp"]) == 1 and "no carrier" in capsys.readouterr().out


def test_a_plugin_may_report_doubt_with_any_truth_value(tmp_path, monkeypatch):
    monkeypatch.setattr(BrokenTransport, "write", lambda self, order: self.listener.failed(order, "cut", in_doubt=0))
    with Node("n", transport=BrokenTransport(), log=tmp_path / "n.db") as node:
        sender = node.sender(1, pool := node.register("kv", np.zeros((4, 4))))
        with sender, node.receiver(1, pool, [1], source=node.address):
            sender.send([0])
            with pytest.raises(TransferError, match="cut"):
                sender.wait(10)
    [failed] = [record.event for record in read_log(tmp_path / "n.db") if "in_doubt" in record.event]
    assert failed["in_doubt"] is False


def test_a_plugin_that_fails_to_close_stops_its_node_and_releases_no_blocks(monkeypatch):
    monkeypatch.setattr(BrokenTransport, "fences", True)
    monkeypatch.setattr(BrokenTransport, "close", lambda _: 1 / 0)
    node = Node("d", transport=BrokenTransport())
    node.sender(1, pool := node.register("kv", np.zeros((4, 4))))
    room = node.receiver(1, pool, [1], source=node.address)
    with pytest.raises(QuarantineError) as raised:
        node.close(timeout=0)
    node.close()
    assert isinstance(raised.value.__context__, ZeroDivisionError) and not room.releasable
