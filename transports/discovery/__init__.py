"""Finding a node by its name. It is only ever a hint: whoever gets a message checks that it was meant."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from ...events.extras import from_extra


class Listing(Struct, frozen=True):
    name: str
    incarnation: int
    address: str
    epoch: int = 0
    """Of its lease on a shared log."""

    def seniority(self) -> tuple[int, int]:
        """A name stands for the highest, since its predecessor's listing may not have run out yet."""
        return self.epoch, self.incarnation


class Discovery(Protocol):
    """No call but `close` waits."""

    def start(self, on_change: Callable[[set[str]], None]) -> None:
        """`on_change` gets the names that may stand for another address now."""

    def publish(self, listing: Listing | None) -> None:
        """In place of what this node has published so far."""

    def locate(self, name: str) -> str | None: ...

    def addresses(self) -> dict[str, str]: ...

    def close(self) -> None: ...


def open_discovery(url: str, lease_s: float) -> Discovery:
    with from_extra("etcd", "discovery"):
        from .etcd import EtcdDiscovery
    return EtcdDiscovery(url, lease_s)
