"""`kvratchet doctor` between two hosts, and its arguments."""

import threading

import pytest
from remote import doctors, two_hosts

from kvratchet.cli import main
from kvratchet.runtime import Node
from kvratchet.transports import devices, traffic
from kvratchet.transports.memory import HostMemory


def test_both_hosts_name_the_card_that_carried_the_bytes():
    with two_hosts() as hosts:
        statuses, sent, received = doctors(hosts)
    same = {"works": True, "detail": "tcp", "memory": "host", "carried_by": ["IP on v0"], "checked_bytes": 2**25}
    assert statuses == [0, 0] and sent == same | {"gib_per_s": None}
    assert received.pop("gib_per_s") > 0 and received == same


def test_hosts_with_different_sizes_are_told_both():
    with two_hosts() as hosts:
        statuses, *findings = doctors(hosts, receiver=["--mib", "4"])
    assert statuses == [1, 1] and all("--mib 8" in each["detail"] and "--mib 4" in each["detail"] for each in findings)


@pytest.mark.parametrize("wrong_turn", [0, 3])
def test_one_wrong_bit_fails_the_check_on_both_hosts(monkeypatch, capsys, wrong_turn):
    receiver, scatter, turns = Node.receiver, HostMemory.scatter, []

    def flip_a_bit(memory, view, blocks, window):
        scatter(memory, view, blocks, window)
        memory.rows[0][blocks[-1], -1] ^= turns[-1] == wrong_turn

    monkeypatch.setattr(Node, "receiver", lambda node, id, *a, **k: turns.append(id) or receiver(node, id, *a, **k))
    monkeypatch.setattr(HostMemory, "scatter", flip_a_bit)
    statuses, flags, said = [], ["doctor", "--mib", "1", "--listen", "tcp://127.0.0.1:0"], ""
    (sender := threading.Thread(target=lambda: statuses.append(main(flags)), daemon=True)).start()
    while not said.endswith("\n"):
        sender.join(0.01)
        said += capsys.readouterr().err
    statuses.append(main([*flags, "--source", said.split()[-1]]))
    sender.join(30)
    assert statuses == [1, 1] and capsys.readouterr().out.count("1 of 32 blocks arrived wrong") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--source tcp://127.0.0.1:1", "needs --listen"),
        ("--mib 4", "needs --listen"),
        ("tcp rdma --listen tcp://127.0.0.1:0", "takes one transport"),
        ("--listen 10.0.0.1", "option listen: an address looks like"),
        ("--listen tcp://10.0.0.1:0", "in KVRATCHET_SECRET, or turn on option insecure"),
        ("--listen tcp://127.0.0.1:0 --source 10.0.0.1", "--source: an address looks like"),
        ("--listen tcp://127.0.0.1:0 --mib 1 --block-kib 2048", "more than all of --mib"),
        ("tcp --device mlx5_0", "--device is for rdma"),
        ("nixl --gid-index 3", "--gid-index is for rdma"),
        ("--gpu 99", "--gpu 99: torch sees"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(capsys, flags, message):
    assert main(["doctor", *flags.split()]) == 2 and message in capsys.readouterr().err


def test_the_counters_of_each_kind_of_card_are_read_as_bytes(tmp_path, monkeypatch):
    for name, count in {
        "mlx5_0/ports/1/counters/port_rcv_data": 10,
        "mlx5_0/ports/1/counters/port_xmit_data": 1,
        "efa_0/ports/1/hw_counters/rx_bytes": 7,
        "efa_0/ports/1/hw_counters/tx_bytes": 1,
        "other/ports/1/counters/port_rcv_data": "N/A (no PMA)",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{count}\n")
    monkeypatch.setattr(devices, "SYSFS", tmp_path)
    carried = {name: count for name, count in traffic.carried_bytes().items() if not name.startswith("IP on ")}
    assert carried == {"RDMA on efa_0:1": 8, "RDMA on mlx5_0:1": 44}
