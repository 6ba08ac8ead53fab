"""Control addresses: `tcp://host:port`."""

import ipaddress
import re
import socket
from functools import lru_cache

_ADDRESS = re.compile(r"tcp://([\w.-]{1,253}):(\d{1,5})", re.ASCII)


@lru_cache(maxsize=4096)
def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if match is None or int(match[2]) > 65535:
        raise ValueError(f"an address looks like tcp://127.0.0.1:7000, not {address!r}")
    return match[1], int(match[2])


def resolve_listen(listen: str, insecure: bool) -> tuple[str, int]:
    """The IP and port to bind, which is also what peers are told to dial."""
    host, port = split_address(listen)
    try:
        ip = ipaddress.ip_address(socket.gethostbyname(host))
    except OSError as error:
        raise ValueError(f"listen={listen!r}: cannot resolve {host}: {error}") from None
    if ip.is_unspecified:
        raise ValueError(f"listen={listen!r}: peers cannot dial a wildcard; give this host's own address")
    if not (ip.is_loopback or insecure):
        raise ValueError(
            f"listen={listen!r}: anyone who reaches that address could open rooms; pass insecure=True to allow it"
        )
    return str(ip), port
