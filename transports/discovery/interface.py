"""The interface of a discovery service, and the listings that it holds."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct


class Listing(Struct, frozen=True):
    """What a node publishes about itself: the address of one incarnation of a name."""

    name: str
    incarnation: int
    address: str
    epoch: int = 0
    """The epoch of the node's lease on a shared log, or 0 if it has none."""

    def precedence(self) -> tuple[int, int]:
        """Return the sort key among listings of one name. The highest wins, as a predecessor's may not have expired."""
        return self.epoch, self.incarnation


class Discovery(Protocol):
    """A directory of nodes by name. Only `close` blocks."""

    def start(self, on_change: Callable[[set[str]], None]) -> None:
        """Start following the directory. `on_change` is called with the names whose address may have changed."""

    def publish(self, listing: Listing | None) -> None:
        """Replace this node's listing, or withdraw it if `listing` is None."""

    def locate(self, name: str) -> str | None:
        """Return the address listed for the name, or None if there is none."""
        ...

    def addresses(self) -> dict[str, str]:
        """Return the address of every listed name."""
        ...

    def close(self) -> None:
        """Withdraw this node's listing, and stop following the directory."""
