"""Addresses of the form `tcp://host:port`, and the settings with which a node listens.

An error names an option by its bare name, which is the same for `Node`, for the commands and for the connectors.
"""

import hashlib
import ipaddress
import os
import re
import socket
import struct
from dataclasses import dataclass, field
from functools import lru_cache

SECRET_VARIABLE = "KVRATCHET_SECRET"

IP = ipaddress.IPv4Address | ipaddress.IPv6Address

RESET_ON_CLOSE = struct.pack("ii", 1, 0)
"""The value of `SO_LINGER` with which closing a socket discards its unsent bytes and resets the connection."""

_ADDRESS = re.compile(r"tcp://(?:([\w.-]{1,253})|\[([\da-fA-F:.]{2,45})\]):(\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Site:
    """Where a node listens, and how it authenticates peers. A plugin receives it in `Transport.start`."""

    ip: str
    """The IP address to listen on. It may be a wildcard."""
    port: int = 0
    """The control port, or 0 for a free one."""
    data_port: int = 0
    """The port on which to listen for data, or 0 for a free one. Peers connect to it at `host`."""
    advertised: tuple[str, int] | None = None
    """The host and control port that peers connect to, if those differ from `ip` and `port`."""
    key: bytes = field(default=b"", repr=False)
    """A key derived from the node's secret, or empty if the node has no secret."""
    insecure: bool = False
    """Whether the user allows connections that are not authenticated, by passing `insecure=True` to the node."""

    @property
    def host(self) -> str:
        """The host name or IP address that peers connect to."""
        return self.advertised[0] if self.advertised else self.ip

    @property
    def is_loopback(self) -> bool:
        """Whether `host` is a loopback address, which other hosts cannot reach."""
        advertised = literal_ip(self.host)
        return advertised is not None and advertised.is_loopback


@lru_cache(maxsize=4096)
def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of an address. Raise `ValueError` if it is malformed."""
    match = _ADDRESS.fullmatch(address)
    if match is None or int(match[3]) > 65535 or (match[2] and literal_ip(match[2]) is None):
        raise ValueError(f"an address looks like tcp://127.0.0.1:7000 or tcp://[::1]:7000, not {address!r}")
    return match[1] or match[2], int(match[3])


def join_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def literal_ip(host: str) -> IP | None:
    """Return the host as an IP address, or None if it is a name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def resolve(host: str) -> IP:
    """Look up a host's IP address, or raise `OSError`.

    IPv4 is preferred, so that the listening and the connecting side agree on a name that has both kinds of address.
    """
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise OSError(f"cannot resolve {host}: {error}") from None
    return ipaddress.ip_address(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def family_of(ip: IP) -> socket.AddressFamily:
    return socket.AF_INET if ip.version == 4 else socket.AF_INET6


def is_this_host(ip: IP) -> bool:
    """Return whether the address belongs to one of this host's interfaces."""
    try:
        with socket.socket(family_of(ip), socket.SOCK_DGRAM) as probe:
            probe.bind((str(ip), 0))
    except OSError:
        return False
    return True


def make_site(listen: str, advertise: str | None, data_port: int, secret: str | bytes | None, insecure: bool) -> Site:
    """Build a `Site` from a node's network options. Raise `ValueError` if one is invalid or unsafe."""
    host, port = _split_setting("listen", listen)
    try:
        ip = resolve(host)
    except OSError as error:
        raise ValueError(f"option listen is {listen}: {error}") from None
    if data_port not in range(65536):
        raise ValueError(f"data_port must be a port number, not {data_port!r}")
    if advertise is None and ip.is_unspecified:
        raise ValueError(
            f"option listen is {listen}, a wildcard that peers cannot dial; set option advertise to this host's address"
        )
    advertised = None if advertise is None else _parse_advertise(advertise, ip)
    key = _derive_key(secret)
    if not (ip.is_loopback or key or insecure):
        raise ValueError(
            f"option listen is {listen}, and anyone who reaches that address could open rooms;"
            f" put a secret in {SECRET_VARIABLE}, or turn on option insecure"
        )
    return Site(str(ip), port, data_port, advertised, key, bool(insecure))


def _split_setting(name: str, address: object) -> tuple[str, int]:
    """Split an address, naming the option that it came from in any error."""
    try:
        return split_address(str(address))
    except ValueError as error:
        raise ValueError(f"option {name}: {error}") from None


def _parse_advertise(advertise: str, listening_on: IP) -> tuple[str, int]:
    """Return the host and port of `advertise`. Raise `ValueError` if peers could not connect to them."""
    host, port = _split_setting("advertise", advertise)
    try:
        ip = resolve(host)
    except OSError:
        return host, port  # Peers may be able to resolve a name that we cannot.
    if ip.is_unspecified:
        raise ValueError(
            f"option advertise is {advertise}, a wildcard that peers cannot dial; give this host's address"
        )
    if ip.is_loopback and not listening_on.is_loopback:
        raise ValueError(f"option advertise is {advertise}, on loopback ({ip}), which peers on other hosts cannot dial")
    return host, port


def _derive_key(secret: object) -> bytes:
    """Derive the key from the given secret, or else from the environment's. Return an empty key if there is none."""
    if secret is None and not (secret := os.environ.get(SECRET_VARIABLE)):
        return b""
    if not isinstance(secret, str | bytes) or not secret:
        raise ValueError("secret must be a str or bytes, and not empty")
    # The hash is slow on purpose, because a recorded handshake lets an attacker test guesses.
    return hashlib.scrypt(os.fsencode(secret), salt=b"kvratchet", n=2**14, r=8, p=1, dklen=32)
