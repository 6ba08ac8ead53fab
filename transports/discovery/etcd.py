"""Discovery with etcd. One thread keeps our listing under a lease; another keeps a copy of everyone's."""

import logging
import math
import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from ..address import split_address
from . import Listing
from .etcd_client import ANSWER_S, EtcdClient, EtcdError

_RETRY_S = 0.25
_RENEWALS_PER_LEASE = 4

_logger = logging.getLogger("kvratchet")


class _Pair(Struct):
    key: bytes
    value: bytes = b""


class _Header(Struct):
    revision: int = 0


class _Range(Struct):
    header: _Header
    kvs: tuple[_Pair, ...] = ()


class _Change(Struct):
    kv: _Pair
    """Without a value if it was deleted."""


class _Result(Struct):
    id: int = field(default=0, name="ID")
    ttl: int = field(default=0, name="TTL")
    events: tuple[_Change, ...] = ()
    canceled: bool = False


class _Streamed(Struct):
    result: _Result | None = None
    error: object = None


class EtcdDiscovery:
    """While etcd is away, the copy stays as it was."""

    def __init__(self, url: str, lease_s: float) -> None:
        self._gateway = EtcdClient(url)
        self._lease_s = lease_s
        self._lease = 0
        self._wanted: Listing | None = None
        self._written: Listing | None = None
        self._listings: dict[str, dict[bytes, Listing]] = {}
        """By name and key. Only the watching thread writes, and it replaces each inner dict whole."""
        self._on_change: Callable[[set[str]], None] = lambda names: None
        self._troubles: set[str] = set()
        self._closed, self._has_news = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, on_change: Callable[[set[str]], None]) -> None:
        self._on_change = on_change
        for job in (self._keep_lease, self._keep_copy):
            self._threads.append(threading.Thread(target=job, name="kvratchet-etcd", daemon=True))
            self._threads[-1].start()

    def publish(self, listing: Listing | None) -> None:
        self._wanted = listing
        self._has_news.set()

    def locate(self, name: str) -> str | None:
        listings = self._listings.get(name)
        return max(listings.values(), key=Listing.seniority).address if listings else None

    def addresses(self) -> dict[str, str]:
        return {name: address for name in sorted(self._listings.copy()) if (address := self.locate(name))}

    def close(self) -> None:
        self._closed.set()
        self._has_news.set()
        for thread in self._threads:
            thread.join(2 * ANSWER_S)

    # Our own listing

    def _keep_lease(self) -> None:
        """Even with nothing to publish, since only these calls show that the watch's endpoint has gone quiet."""
        while not self._closed.is_set():
            self._has_news.clear()
            try:
                self._renew()
                self._has_news.wait(self._lease_s / _RENEWALS_PER_LEASE)
            except EtcdError as error:
                self._complain(error)
        with suppress(EtcdError):  # then it runs out instead
            self._revoke()
        self._gateway.move_on()
        self._threads[-1].join(ANSWER_S)
        self._gateway.close()

    def _renew(self) -> None:
        call, wanted = self._gateway.call, self._wanted
        if wanted is None and self._written is not None:
            self._revoke()
        if not (self._lease and self._result_of(call("/v3/lease/keepalive", {"ID": self._lease}, _Streamed)).ttl):
            self._written = None
            self._lease = call("/v3/lease/grant", {"TTL": math.ceil(self._lease_s)}, _Result).id
        if wanted is not None:
            key = f"{self._gateway.prefix}{wanted.name}/{wanted.incarnation}".encode()
            if wanted != self._written or key not in self._listings.get(wanted.name, ()):
                call("/v3/kv/put", {"key": key, "value": msgspec.json.encode(wanted), "lease": self._lease}, _Result)
                self._written = wanted

    def _revoke(self) -> None:
        lease, self._lease, self._written = self._lease, 0, None
        if lease:
            self._gateway.call("/v3/lease/revoke", {"ID": lease}, _Result)

    # Everyone's

    def _keep_copy(self) -> None:
        while not self._closed.is_set():
            try:
                self._list_and_watch()
                self._closed.wait(_RETRY_S)
            except EtcdError as error:
                self._complain(error)

    def _list_and_watch(self) -> None:
        """Each break, a compaction too, is healed by a new list: etcd may even have been restored from a backup."""
        prefix = self._gateway.prefix.encode()
        keys = {"key": prefix, "range_end": prefix[:-1] + b"0"}  # "0" follows "/"
        listed = self._gateway.call("/v3/kv/range", keys, _Range)
        gone = {key for listings in self._listings.values() for key in listings} - {pair.key for pair in listed.kvs}
        self._apply([*listed.kvs, *map(_Pair, gone)])
        watch = {"create_request": keys | {"start_revision": listed.header.revision + 1}}
        for line in () if self._closed.is_set() else self._gateway.stream("/v3/watch", watch, _Streamed):
            if (result := self._result_of(line)).canceled or self._closed.is_set():
                return
            if self._troubles:
                self._troubles = set()
                _logger.warning("%s answers again", self._gateway.name)
            self._apply([change.kv for change in result.events])

    def _apply(self, pairs: list[_Pair]) -> None:
        names: set[str] = set()
        for pair in pairs:
            name = pair.key.decode(errors="replace").removeprefix(self._gateway.prefix).rpartition("/")[0]
            listings = {key: listing for key, listing in self._listings.get(name, {}).items() if key != pair.key}
            if (listing := _read(pair.value)) is not None and listing.name == name:
                listings[pair.key] = listing
            if listings:
                self._listings[name] = listings
            else:
                self._listings.pop(name, None)
            names.add(name)
        if names:
            self._on_change(names)

    def _result_of(self, line: _Streamed) -> _Result:
        if line.result is None:
            self._gateway.move_on()
            raise EtcdError(f"it says {line.error!r:.300}")
        return line.result

    def _complain(self, error: EtcdError) -> None:
        if not self._closed.is_set() and str(error) not in self._troubles and len(self._troubles) < 20:
            self._troubles.add(str(error))
            _logger.warning("cannot use %s, and going on trying: %s", self._gateway.name, error)
        self._closed.wait(_RETRY_S)


def _read(value: bytes) -> Listing | None:
    try:
        listing = msgspec.json.decode(value, type=Listing)
        split_address(listing.address)
    except (ValueError, RecursionError):
        return None
    return listing
