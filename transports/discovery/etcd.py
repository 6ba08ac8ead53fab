"""Discovery with etcd. One thread keeps this node's listing under a lease, and another caches all listings."""

import logging
import math
import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from ..address import split_address
from .etcd_client import TIMEOUT_S, EtcdClient, EtcdError
from .interface import Listing

_RETRY_S = 0.25
_RENEWALS_PER_LEASE = 4

_logger = logging.getLogger("kvratchet")


class _KeyValue(Struct):
    key: bytes
    value: bytes = b""


class _Header(Struct):
    revision: int = 0


class _Range(Struct):
    """The response to a range request."""

    header: _Header
    kvs: tuple[_KeyValue, ...] = ()


class _Change(Struct):
    """One event of a watch."""

    kv: _KeyValue
    """The key and its new value, which is empty if the key was deleted."""


class _Result(Struct):
    """The fields that we read from the responses to lease and watch requests."""

    id: int = field(default=0, name="ID")
    ttl: int = field(default=0, name="TTL")
    events: tuple[_Change, ...] = ()
    canceled: bool = False


class _StreamLine(Struct):
    """One line of a streamed response, which holds either a result or an error."""

    result: _Result | None = None
    error: object = None


class EtcdDiscovery:
    """A `Discovery` on etcd. While etcd is unreachable, lookups use the listings that were last seen."""

    def __init__(self, url: str, lease_s: float) -> None:
        self._client = EtcdClient(url)
        self._lease_s = lease_s
        self._lease = 0
        self._wanted: Listing | None = None
        self._written: Listing | None = None
        self._listings: dict[str, dict[bytes, Listing]] = {}
        """The cached listings, by name and then by etcd key.

        Only the watching thread writes here. It replaces each inner dict whole, so readers need no lock.
        """
        self._on_change: Callable[[set[str]], None] = lambda names: None
        self._logged_errors: set[str] = set()
        self._closed, self._wake = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, on_change: Callable[[set[str]], None]) -> None:
        self._on_change = on_change
        for job in (self._maintain_lease, self._maintain_cache):
            self._threads.append(threading.Thread(target=job, name="kvratchet-etcd", daemon=True))
            self._threads[-1].start()

    def publish(self, listing: Listing | None) -> None:
        self._wanted = listing
        self._wake.set()

    def locate(self, name: str) -> str | None:
        listings = self._listings.get(name)
        return max(listings.values(), key=Listing.precedence).address if listings else None

    def addresses(self) -> dict[str, str]:
        return {name: address for name in sorted(self._listings.copy()) if (address := self.locate(name))}

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        for thread in self._threads:
            thread.join(2 * TIMEOUT_S)

    # Our own listing

    def _maintain_lease(self) -> None:
        """Renew the lease until `close`, and then revoke it and close the client.

        This runs even with nothing to publish, because only a failed call reveals that the watch's endpoint is dead.
        """
        while not self._closed.is_set():
            try:
                self._renew()
                self._wake.wait(self._lease_s / _RENEWALS_PER_LEASE)
                self._wake.clear()  # This precedes the check for a close, so that a close cannot be slept through.
            except EtcdError as error:
                self._log_and_pause(error)
        with suppress(EtcdError):  # If this fails, the lease expires by itself.
            self._revoke()
        self._client.switch_endpoint()
        self._threads[-1].join(TIMEOUT_S)
        self._client.close()

    def _renew(self) -> None:
        """Renew the lease or get a new one, and write this node's listing if it has changed or is missing."""
        call, wanted = self._client.call, self._wanted
        if wanted is None and self._written is not None:
            self._revoke()
        if not (self._lease and self._result_of(call("/v3/lease/keepalive", {"ID": self._lease}, _StreamLine)).ttl):
            self._written = None
            self._lease = call("/v3/lease/grant", {"TTL": math.ceil(self._lease_s)}, _Result).id
        if wanted is not None:
            key = f"{self._client.prefix}{wanted.name}/{wanted.incarnation}".encode()
            if wanted != self._written or key not in self._listings.get(wanted.name, ()):
                call("/v3/kv/put", {"key": key, "value": msgspec.json.encode(wanted), "lease": self._lease}, _Result)
                self._written = wanted

    def _revoke(self) -> None:
        lease, self._lease, self._written = self._lease, 0, None
        if lease:
            self._client.call("/v3/lease/revoke", {"ID": lease}, _Result)

    # Everyone's

    def _maintain_cache(self) -> None:
        while not self._closed.is_set():
            try:
                self._list_and_watch()
                self._closed.wait(_RETRY_S)
            except EtcdError as error:
                self._log_and_pause(error)

    def _list_and_watch(self) -> None:
        """Load all listings, and then apply changes until the watch ends.

        A watch is never resumed, because etcd may have been compacted or restored from a backup in the meantime.
        """
        prefix = self._client.prefix.encode()
        keys = {"key": prefix, "range_end": prefix[:-1] + b"0"}  # "0" is the character after "/".
        listed = self._client.call("/v3/kv/range", keys, _Range)
        gone = {key for listings in self._listings.values() for key in listings} - {pair.key for pair in listed.kvs}
        self._apply([*listed.kvs, *map(_KeyValue, gone)])
        watch = {"create_request": keys | {"start_revision": listed.header.revision + 1}}
        for line in () if self._closed.is_set() else self._client.stream("/v3/watch", watch, _StreamLine):
            if (result := self._result_of(line)).canceled or self._closed.is_set():
                return
            if self._logged_errors:
                self._logged_errors = set()
                _logger.warning("%s answers again", self._client.name)
            self._apply([change.kv for change in result.events])

    def _apply(self, pairs: list[_KeyValue]) -> None:
        """Update the cache and report the affected names. An empty or invalid value removes its key."""
        names: set[str] = set()
        for pair in pairs:
            name = pair.key.decode(errors="replace").removeprefix(self._client.prefix).rpartition("/")[0]
            listings = {key: listing for key, listing in self._listings.get(name, {}).items() if key != pair.key}
            if (listing := _decode_listing(pair.value)) is not None and listing.name == name:
                listings[pair.key] = listing
            if listings:
                self._listings[name] = listings
            else:
                self._listings.pop(name, None)
            names.add(name)
        if names:
            self._on_change(names)

    def _result_of(self, line: _StreamLine) -> _Result:
        """Return the line's result. If it holds an error, switch to the next endpoint and raise `EtcdError`."""
        if line.result is None:
            self._client.switch_endpoint()
            raise EtcdError(f"it says {line.error!r:.300}")
        return line.result

    def _log_and_pause(self, error: EtcdError) -> None:
        """Log an error unless it was already logged in this outage, and wait before the next attempt."""
        if not self._closed.is_set() and str(error) not in self._logged_errors and len(self._logged_errors) < 20:
            self._logged_errors.add(str(error))
            _logger.warning("cannot use %s, and going on trying: %s", self._client.name, error)
        self._closed.wait(_RETRY_S)


def _decode_listing(value: bytes) -> Listing | None:
    """Return the listing in a value, or None if the value is not a valid one."""
    try:
        listing = msgspec.json.decode(value, type=Listing)
        split_address(listing.address)
    except (ValueError, RecursionError):
        return None
    return listing
