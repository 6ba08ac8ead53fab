"""The gateway's settings."""

from dataclasses import dataclass
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

EngineRole = Literal["prefill", "decode", "union"]
WAIT_FOR_COORDINATOR_S = 30
"""How long a request waits for a coordinator that does not answer, and how long `/ready` stays on without one."""


class Address(NamedTuple):
    """Where an engine serves HTTP."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def address_of(url: str) -> Address:
    """Return the address in an engine's URL. Raise `ValueError` if it has anything else, but for a path of `/v1`."""
    parts = urlsplit(url if "//" in url else f"http://{url}")
    has_more = parts.username or parts.query or parts.fragment or parts.path.rstrip("/") not in ("", "/v1")
    if parts.scheme != "http" or not parts.hostname or has_more:
        raise ValueError("an engine's URL has the form http://HOST:PORT")
    return Address(parts.hostname, parts.port or 80)


@dataclass(frozen=True)
class Options:
    """The settings of one gateway. `kvratchet gateway --help` describes them."""

    engines: dict[Address, EngineRole]
    api_key: str | None
    engine_api_key: str | None
    allow_media_urls: bool
    max_requests: int | None
    max_wait: float
    stall_timeout: float
    drain_delay: float
    drain_timeout: float
