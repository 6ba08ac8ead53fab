"""Lists the host's RDMA ports from sysfs, and chooses one."""

import errno
import ipaddress
import os
import resource
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .plugin import UnavailableError
from .topology import card_for

SYSFS = Path("/sys/class/infiniband")
PEER_MEMORY = [Path("/sys/module/nvidia_peermem"), Path("/sys/kernel/mm/memory_peers")]
"""One of these exists if a kernel module lets RDMA cards pin GPU memory by its address."""
NO_DEVICE = (
    "this host has no RDMA device: load its card's driver, give a container /dev/infiniband,"
    " or make one in software with `rdma link add rxe0 type rxe netdev eth0`"
)


class Port(NamedTuple):
    """A port of an RDMA device, with one of its addresses (GIDs)."""

    device: str
    number: int
    gid_index: int
    gid: ipaddress.IPv6Address
    kind: str
    """One of `InfiniBand`, `RoCE v2` and `RoCE v1`."""
    gigabits: float
    """The port's rate, or 0 if it is not known."""

    @property
    def address(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        return self.gid.ipv4_mapped or self.gid

    def __str__(self) -> str:
        return f"{self.device} port {self.number}, GID {self.gid_index} ({self.kind}, {self.address})"


def port_folders() -> list[Path]:
    """Return the sysfs folder of each RDMA port, whose path ends in `DEVICE/ports/NUMBER`."""
    return sorted(SYSFS.glob("*/ports/*"))


def port_name(folder: Path) -> str:
    """Return a port's name as UCX and NCCL write it, such as `mlx5_0:1`."""
    return f"{folder.parents[1].name}:{folder.name}"


def is_active(folder: Path) -> bool:
    return _read(folder / "state").endswith(": ACTIVE")


def active_ports() -> list[Port]:
    """Return a `Port` for each address of each active port. Raise `UnavailableError` if there is none."""
    folders = port_folders()
    if not folders:
        raise UnavailableError(NO_DEVICE)
    ports = [port for folder in folders if is_active(folder) for port in _ports_in(folder)]
    if not ports:
        states = ", ".join(f"{f.parents[1].name} port {f.name} is {_read(f / 'state').split()[-1]}" for f in folders)
        raise UnavailableError(f"no RDMA port is active and has an address: {states}; see `rdma link`")
    return ports


def choose_port(
    ip: str,
    device: str | None = None,
    number: int | None = None,
    gid_index: int | None = None,
    *,
    gpu: str | None = None,
) -> Port:
    """Return the best active port that matches the arguments, or raise `UnavailableError`.

    `RdmaTransport` gives the order of preference.

    Args:
        ip: The node's own address.
        gpu: The PCI address of the node's GPU, if it has one.
    """
    ports, wanted = active_ports(), {"device": device, "port": number, "gid_index": gid_index}
    matching = [
        port for port in ports if all(w in (None, actual) for w, actual in zip(wanted.values(), port, strict=False))
    ]
    if not matching:
        given = ", ".join(f"{name}={value!r}" for name, value in wanted.items() if value is not None)
        raise UnavailableError(f"no active RDMA port has {given}; there is {'; '.join(map(str, ports))}")

    def quality(port: Port) -> tuple[bool, float]:
        is_routable = port.kind == "InfiniBand" or (port.kind == "RoCE v2" and not port.address.is_link_local)
        return is_routable, port.gigabits

    def preference(port: Port) -> tuple[bool, ...]:
        is_v2 = port.kind == "RoCE v2"
        return is_v2 and str(port.address) == ip, port.kind == "InfiniBand", is_v2, not port.address.is_link_local

    best = [port for port in matching if quality(port) == max(map(quality, matching))]
    # Ranks on InfiniBand cannot reach ranks on Ethernet, so all of them take the kind that has the most cards.
    cards = Counter(kind for kind, _ in {(port.kind, port.device) for port in best})
    kind = max(best, key=lambda port: (cards[port.kind], preference(port))).kind
    best = [port for port in best if port.kind == kind]
    if gpu is not None:
        card = card_for(gpu, {port.device: SYSFS / port.device / "device" for port in best})
        best = [port for port in best if port.device == card] or best
    return max(best, key=preference)


def memlock_advice() -> str | None:
    """Return advice on raising the limit on locked memory, or None if there is no limit."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    return (
        f"this process may lock only {limit:,} bytes in all: raise that with `ulimit -l unlimited`,"
        " LimitMEMLOCK=infinity under systemd, or --ulimit memlock=-1 for a container"
    )


def peer_memory_advice() -> str | None:
    """Return advice on letting verbs pin GPU memory, or None if the kernel can already do that."""
    if any(path.exists() for path in PEER_MEMORY):
        return None
    return (
        "the nvidia-peermem module is not loaded, and without it the rdma transport cannot pin GPU memory:"
        ' run `modprobe nvidia-peermem`, or use transport="nixl", which can do without it'
    )


def _ports_in(folder: Path) -> Iterator[Port]:
    """Yield a `Port` for each GID in a port's sysfs folder."""
    is_infiniband = _read(folder / "link_layer") == "InfiniBand"
    gigabits = float((_read(folder / "rate") or "0").split()[0])
    for index in sorted(map(int, os.listdir(folder / "gids"))):
        gid = ipaddress.IPv6Address(_read(folder / f"gids/{index}") or 0)
        if int(gid) % 2**64:  # An empty slot has only a prefix, and no type to read.
            kind = "InfiniBand" if is_infiniband else _read(folder / f"gid_attrs/types/{index}").removeprefix("IB/")
            if kind:
                yield Port(folder.parents[1].name, int(folder.name), index, gid, kind, gigabits)


def _read(path: Path) -> str:
    """Return a file's text, or nothing if the kernel withholds it, as it does for a GID of another container."""
    try:
        return path.read_text().strip()
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return ""
