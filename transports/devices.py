"""The RDMA ports that the kernel lists, and which of them to use."""

import ipaddress
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .plugin import UnavailableError

SYSFS = Path("/sys/class/infiniband")
NO_DEVICE = (
    "this host has no RDMA device: load its card's driver, give a container /dev/infiniband,"
    " or make one in software with `rdma link add rxe0 type rxe netdev eth0`"
)


class Port(NamedTuple):
    """One way in and out: a port, under one of its addresses."""

    device: str
    number: int
    gid_index: int
    gid: ipaddress.IPv6Address
    kind: str
    """`InfiniBand`, `RoCE v2` or `RoCE v1`."""

    def __str__(self) -> str:
        address = self.gid.ipv4_mapped or self.gid
        return f"{self.device} port {self.number}, GID {self.gid_index} ({self.kind}, {address})"


def active_ports() -> list[Port]:
    folders = sorted(SYSFS.glob("*/ports/*"))
    if not folders:
        raise UnavailableError(NO_DEVICE)
    ports = [port for folder in folders if _read(folder / "state").endswith(": ACTIVE") for port in _gids(folder)]
    if not ports:
        states = ", ".join(f"{f.parents[1].name} port {f.name} is {_read(f / 'state').split()[-1]}" for f in folders)
        raise UnavailableError(f"no RDMA port is active and has an address: {states}; see `rdma link`")
    return ports


def choose_port(ip: str, device: str | None = None, number: int | None = None, gid_index: int | None = None) -> Port:
    """Of those that match, the one with the node's own address; else InfiniBand; else the most routable."""
    ports, wanted = active_ports(), {"device": device, "port": number, "gid_index": gid_index}
    matching = [port for port in ports if all(w in (None, has) for w, has in zip(wanted.values(), port, strict=False))]
    if not matching:
        given = ", ".join(f"{name}={value!r}" for name, value in wanted.items() if value is not None)
        raise UnavailableError(f"no active RDMA port has {given}; there is {'; '.join(map(str, ports))}")

    def merit(port: Port) -> tuple[bool, ...]:
        address, is_v2 = port.gid.ipv4_mapped or port.gid, port.kind == "RoCE v2"
        return is_v2 and str(address) == ip, port.kind == "InfiniBand", is_v2, not address.is_link_local

    return max(matching, key=merit)


def lockable_advice() -> str | None:
    """What to do, if the limit on locked memory may be why a call failed."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    return (
        f"this process may lock only {limit:,} bytes in all: raise that with `ulimit -l unlimited`,"
        " LimitMEMLOCK=infinity under systemd, or --ulimit memlock=-1 for a container"
    )


def _gids(folder: Path) -> Iterator[Port]:
    is_infiniband = _read(folder / "link_layer") == "InfiniBand"
    for index in sorted(map(int, os.listdir(folder / "gids"))):
        gid = ipaddress.IPv6Address(_read(folder / f"gids/{index}"))
        if int(gid) % 2**64:  # an empty slot has only a prefix, and no type to read
            kind = "InfiniBand" if is_infiniband else _read(folder / f"gid_attrs/types/{index}").removeprefix("IB/")
            yield Port(folder.parents[1].name, int(folder.name), index, gid, kind)


def _read(path: Path) -> str:
    return path.read_text().strip()
