"""Which card each rank takes, on mocks of sysfs."""

import errno
import sys
from ipaddress import IPv6Address
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvratchet.transports import devices, topology

HOST_IP = "10.0.0.1"


class Host:
    """A sysfs. A place in the PCI tree is a path such as `pci0/switch-1/port-2`."""

    def __init__(self, root):
        self.root, self.count = root, 0
        (root / "bus").mkdir()

    def device(self, place, numa, kind, vendor):
        self.count += 1
        address = f"0000:{self.count:02x}:00.0"
        self._write(self.root / "devices" / place / address, {"numa_node": numa, "class": kind, "vendor": vendor})
        (self.root / "bus" / address).symlink_to(self.root / "devices" / place / address)
        return address

    def gpu(self, place, numa=0):
        return self.device(place, numa, "0x030200", "0x10de")

    def card(self, name, place, numa=0, gigabits=400, ips=None):
        """Add an InfiniBand card, or with `ips` a RoCE card, which also has a link-local GID."""
        gids = [f"fe80::{self.count + 1}", *(f"::ffff:{ip}" for ip in ips or ())]
        files = {"state": "4: ACTIVE", "rate": f"{gigabits} Gb/sec (4X)"}
        files["link_layer"] = "InfiniBand" if ips is None else "Ethernet"
        for index, gid in enumerate(gids):
            files |= {f"gids/{index}": IPv6Address(gid).exploded, f"gid_attrs/types/{index}": "RoCE v2"}
        self._write(self.root / "infiniband" / name / "ports/1", files)
        address = self.device(place, numa, "0x020700", "0x15b3")
        (self.root / "infiniband" / name / "device").symlink_to(self.root / "bus" / address)

    @staticmethod
    def _write(folder, files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"{text}\n")


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "SYSFS", tmp_path / "infiniband")
    monkeypatch.setattr(topology, "PCI_DEVICES", tmp_path / "bus")
    return Host(tmp_path)


def cards_of(gpus):
    return [devices.choose_port(HOST_IP, gpu=gpu).device for gpu in gpus]


def test_each_of_eight_gpus_takes_the_card_on_its_own_switch(host):
    host.card("mlx5_0", "pci0/switch-0/port-9", gigabits=25, ips=[HOST_IP])  # for management
    host.card("mlx5_1", "pci3/switch-3/port-1", ips=["10.1.0.1"])  # for storage, on another fabric
    gpus, names = [], [f"mlx5_{number}" for number in (9, 4, 11, 2, 10, 3, 7, 5)]
    for index, name in enumerate(names):
        gpus.append(host.gpu(f"pci{index}/switch-{index}/port-1", index // 4))
        host.card(name, f"pci{index}/switch-{index}/port-2", index // 4)
    assert cards_of(gpus) == names
    assert devices.choose_port(HOST_IP, "mlx5_0", gpu=gpus[5]).device == "mlx5_0"


@pytest.mark.parametrize("per_switch", [2, 8], ids=["two on each switch", "a virtual machine's flat bus"])
def test_gpus_with_the_same_nearest_cards_take_one_each(host, per_switch):
    host.device("pci0/switch-0/display", 0, "0x030000", "0x1a03")
    gpus = [host.gpu(f"pci0/switch-{index // per_switch}/gpu-{index}") for index in range(8)]
    for index in range(8):
        host.card(f"mlx5_{index}", f"pci0/switch-{index // per_switch}/card-{index}", ips=[f"10.{index}.0.2"])
    assert cards_of(gpus) == [f"mlx5_{index}" for index in range(8)]


def test_a_gpu_with_no_card_on_its_switch_takes_one_on_its_numa_node(host):
    gpus = [host.gpu(f"pci{index}", index // 2) for index in range(4)]
    host.card("mlx5_0", "pci8", numa=1)
    host.card("mlx5_1", "pci9", numa=0)
    assert cards_of(gpus) == ["mlx5_1", "mlx5_1", "mlx5_0", "mlx5_0"]


def test_a_container_skips_the_gids_that_are_not_its_own(host, monkeypatch):
    gpu = host.gpu("pci0/switch-0/port-1")
    host.card("mlx5_0", "pci0/switch-0/port-2", ips=["10.1.0.1"])
    host.card("mlx5_1", "pci1/switch-1/port-2", ips=["10.2.0.1", "10.2.0.7"])
    read_text = Path.read_text

    def read_in_container(path):
        if "gid_attrs" in path.parts and not path.match("mlx5_1/ports/1/gid_attrs/types/2"):
            raise OSError(errno.EINVAL, "Invalid argument")
        return read_text(path)

    monkeypatch.setattr(Path, "read_text", read_in_container)
    assert str(devices.choose_port(HOST_IP, gpu=gpu)) == "mlx5_1 port 1, GID 2 (RoCE v2, 10.2.0.7)"


@pytest.mark.parametrize("gpu", [None, "0000:ff:00.0"], ids=["no GPU", "a GPU that sysfs does not list"])
def test_without_a_gpu_the_fastest_card_with_an_address_is_taken(host, gpu):
    host.card("mlx5_0", "pci0", gigabits=25, ips=[HOST_IP])
    host.card("mlx5_1", "pci1", gigabits=400, ips=[])
    host.card("mlx5_2", "pci2", gigabits=200, ips=["10.2.0.1"])
    host.card("mlx5_3", "pci3", gigabits=200, ips=["10.3.0.1"])
    assert devices.choose_port(HOST_IP, gpu=gpu).device == "mlx5_2"
    assert devices.choose_port("10.3.0.1", gpu=gpu).device == "mlx5_3"


def test_the_gpu_is_the_pools_or_else_the_current_one_and_cuda_is_never_started(monkeypatch):
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        current_device=lambda: 1,
        get_device_properties=lambda index: SimpleNamespace(pci_domain_id=0, pci_bus_id=0x18 + index, pci_device_id=0),
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    assert (topology.gpu_address(2), topology.gpu_address(None)) == ("0000:1a:00.0", "0000:19:00.0")
    cuda.is_initialized = lambda: False
    assert topology.gpu_address(None) is None
