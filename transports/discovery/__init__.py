"""Finding a node's address by its name.

A result may be stale, so the recipient of a message checks that the message was meant for it.

- `interface.py`: what a node needs from a discovery service, and the listing that it publishes there.
- `etcd.py`: the implementation on etcd.
- `etcd_client.py`: a client for etcd's JSON gateway.

This package imports only `events` and `transports.address`.
"""

from ...events.extras import from_extra
from .interface import Discovery, Listing

__all__ = ["Discovery", "Listing", "open_discovery"]


def open_discovery(url: str, lease_s: float) -> Discovery:
    """Return a discovery client for an etcd URL, not yet started. Its listing expires `lease_s` after a renewal."""
    with from_extra("etcd", "discovery"):
        from .etcd import EtcdDiscovery
    return EtcdDiscovery(url, lease_s)
