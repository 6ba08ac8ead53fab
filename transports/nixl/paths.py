"""Decides which cards and sockets UCX may use. Left alone, it listens on every interface and falls back to TCP."""

import ipaddress
import os
import socket
from importlib import import_module
from typing import Any, NamedTuple

from ..address import Site, resolve
from ..devices import is_active, port_folders, port_name
from ..plugin import UnavailableError

UNACKNOWLEDGED_S = 60
"""How long a write over TCP may make no progress before the kernel closes its connection.

Nothing else ends a write to a host that has vanished, and the kernel's own limit is about 15 minutes. This one is not
shorter because it also ends a write to a stopped process, whose blocks then stay in quarantine when it wakes.
"""
_INSECURE = (
    "{}, so UCX would listen on TCP, and whoever reaches it can write to this process's memory, whatever the secret:"
    " on a network that you trust, turn on option insecure"
)


class Paths(NamedTuple):
    """What UCX may use, besides the ways to reach another process of the same host."""

    cards: list[str]
    """The RDMA ports, such as `mlx5_0:1`."""
    interface: str | None
    """The network interface on which it listens for TCP, if any."""
    family: str
    """The kind of that interface's address, as UCX spells it."""
    may_write_over_tcp: bool
    """If not, it uses the interface only to set connections up."""

    def settings(self) -> dict[str, str]:
        """Return UCX's settings, without the prefix `UCX_`."""
        settings = {"NET_DEVICES": ",".join(filter(None, [*self.cards, self.interface]))}
        if self.interface:
            # A blocking `connect` to a dead host would hold up the writes to every other peer.
            settings |= {"TCP_AF_PRIO": self.family, "TCP_CONN_NB": "y"}
        if self.may_write_over_tcp:
            settings["TCP_USER_TIMEOUT"] = os.environ.get("UCX_TCP_USER_TIMEOUT") or f"{UNACKNOWLEDGED_S}s"
        elif self.interface:
            settings |= {"TCP_PUT_ENABLE": "n", "PROTO_EMULATION_ENABLE": "n"}
        return settings

    def __str__(self) -> str:
        over_tcp = [f"TCP on {self.interface}"] if self.may_write_over_tcp else []
        return ", ".join(self.cards + over_tcp) or "this host only"


def choose_paths(site: Site) -> Paths:
    """Return the paths that the node and UCX's environment variables allow, or raise `UnavailableError`."""
    transports = os.environ.get("UCX_TLS", "")
    may_write_over_tcp = "tcp" in transports.split(",") and not transports.startswith("^")
    is_loopback = ipaddress.ip_address(site.ip).is_loopback
    cards = _choose_cards(is_loopback)
    if cards and not may_write_over_tcp:
        return Paths(cards, None, "", False)
    if not (site.insecure or (is_loopback and not site.key)):
        if may_write_over_tcp:
            why = "UCX_TLS names tcp"
        elif is_loopback:
            why = "a node on loopback uses only the RDMA cards that UCX_NET_DEVICES names"
        else:
            why = "the node has no RDMA card to use"
        raise UnavailableError(_INSECURE.format(why))
    interface, family = _interface_of(site)
    if not _is_allowed(interface):
        raise UnavailableError(f"UCX_NET_DEVICES rules out {interface}, the only interface on which UCX may listen")
    return Paths(cards, interface, family, may_write_over_tcp)


def active_cards() -> list[str]:
    return [port_name(folder) for folder in port_folders() if is_active(folder)]


def _choose_cards(is_loopback: bool) -> list[str]:
    """Return the cards that `UCX_NET_DEVICES` allows. A node on loopback gets only those that it names."""
    active, wanted = active_cards(), _wanted_devices()
    if wanted == "all" or wanted.startswith("^"):
        return [] if is_loopback else list(filter(_is_allowed, active))
    known = {*active, *(card.split(":")[0] for card in active), *(name for _, name in socket.if_nameindex())}
    if unknown := [name for name in wanted.split(",") if name not in known]:
        there_is = ", ".join(active) or "none"
        raise UnavailableError(f"UCX_NET_DEVICES has {unknown[0]!r}, which is no active RDMA port; there is {there_is}")
    return list(filter(_is_allowed, active))


def _wanted_devices() -> str:
    return os.environ.get("UCX_NET_DEVICES") or "all"


def _is_allowed(device: str) -> bool:
    """Return whether `UCX_NET_DEVICES` allows a card or an interface. A leading `^` makes it a list of exceptions."""
    wanted = _wanted_devices()
    is_named = not {device, device.split(":")[0]}.isdisjoint(wanted.removeprefix("^").split(","))
    return wanted == "all" or is_named != wanted.startswith("^")


def _interface_of(site: Site) -> tuple[str, str]:
    """Return the interface on which UCX would listen at the node's own address, and the kind of that address."""
    ip = ipaddress.ip_address(site.ip)
    ip = resolve(site.host) if ip.is_unspecified else ip
    family = socket.AF_INET if ip.version == 4 else socket.AF_INET6
    psutil: Any = import_module("psutil")
    for name, addresses in psutil.net_if_addrs().items():
        # UCX takes an interface's first address of the kind, and skips IPv6's link-local ones, which have a `%`.
        usable = [each.address for each in addresses if each.family == family and "%" not in each.address]
        if usable[:1] == [str(ip)]:
            return name, "inet" if ip.version == 4 else "inet6"
    raise UnavailableError(
        f"UCX can listen only at the first address of a network interface, which {ip} is not; give the node such an"
        " address"
    )
