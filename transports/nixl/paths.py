"""Decides which cards and sockets UCX may use. Left alone, it listens on every interface and falls back to TCP."""

import ipaddress
import os
import socket
from importlib import import_module
from typing import Any, NamedTuple

from ..address import Site, resolve
from ..devices import is_active, port_folders, port_name
from ..plugin import UnavailableError

_INSECURE = (
    "{} UCX listens on TCP, and whoever reaches it can write to this process's memory, whatever the secret:"
    " pass insecure=True to the node, on a network that you trust"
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
        if self.interface and not self.may_write_over_tcp:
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
        raise UnavailableError(
            _INSECURE.format("with tcp in UCX_TLS," if may_write_over_tcp else "without an RDMA card,")
        )
    return Paths(cards, *_interface_of(site), may_write_over_tcp)


def _choose_cards(is_loopback: bool) -> list[str]:
    """Return the cards that `UCX_NET_DEVICES` names. By default that is all, or none for a node on loopback."""
    active = [port_name(folder) for folder in port_folders() if is_active(folder)]
    wanted = os.environ.get("UCX_NET_DEVICES") or "all"
    names = wanted.removeprefix("^").split(",")
    if wanted == "all" or wanted.startswith("^"):
        return [] if is_loopback else [card for card in active if not _is_named(card, names)]
    known = {*active, *(card.split(":")[0] for card in active), *(name for _, name in socket.if_nameindex())}
    if unknown := [name for name in names if name not in known]:
        there_is = ", ".join(active) or "none"
        raise UnavailableError(f"UCX_NET_DEVICES has {unknown[0]!r}, which is no active RDMA port; there is {there_is}")
    return [card for card in active if _is_named(card, names)]


def _is_named(card: str, names: list[str]) -> bool:
    return card in names or card.split(":")[0] in names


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
