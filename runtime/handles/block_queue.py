"""The callers that wait for blocks. Blocks that come back go to callers that fit, and the others sleep on."""

from bisect import bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from ..hosting.host import Host

T = TypeVar("T")


class Shortage(NamedTuple):
    """Why a caller did not get its blocks."""

    blocks: int
    """It cannot succeed until this many are available."""
    missing_hash: int | None = None
    """It needs fewer once a block with this hash is cached."""


@dataclass(slots=True, eq=False)
class _Caller(Generic[T]):
    serial: int
    take: Callable[[], T | Shortage]
    taken: T | None = None
    shortage: Shortage | None = None
    """Set while it is queued."""


class BlockQueue(Generic[T]):
    """Of the callers that fit, the one that has waited longest is served first."""

    def __init__(self, host: Host, available: Callable[[], int], give_back: Callable[[T], None]) -> None:
        self._host = host
        self._available = available
        self._give_back = give_back
        self._serials = count()
        self._by_size: dict[int, OrderedDict[_Caller[T], None]] = {}
        self._sizes: list[int] = []
        """The keys of `_by_size`, in rising order."""
        self._by_hash: dict[int, dict[_Caller[T], None]] = {}
        self._is_serving = False

    def wait(self, take: Callable[[], T | Shortage], timeout: float | None) -> T | None:
        """Returns what `take` got, or None if the time ran out. `take` runs under the node's lock, on any thread."""
        if timeout == 0:
            with self._host.lock:
                return None if isinstance(taken := take(), Shortage) else taken
        with self._calling(take) as caller:
            self._host.waits.until(caller, partial(self._try, caller), timeout)
        return caller.taken

    async def wait_async(self, take: Callable[[], T | Shortage], timeout: float | None) -> T | None:
        with self._calling(take) as caller:
            await self._host.waits.until_async(caller, partial(self._try, caller), timeout)
        return caller.taken

    def serve(self, cached: Iterable[int] = ()) -> None:
        """Gives blocks to the callers that now fit. `cached` are the hashes that have just entered the cache."""
        for block_hash in cached if self._by_hash else ():
            for caller in list(self._by_hash.get(block_hash, ())):
                self._enqueue(caller, Shortage(0))
        if self._is_serving or not self._sizes:
            return
        self._is_serving, unlucky = True, list[tuple[_Caller[T], Shortage]]()
        try:
            while fitting := self._sizes[: bisect_right(self._sizes, self._available())]:
                caller = min([next(iter(self._by_size[size])) for size in fitting], key=attrgetter("serial"))
                if shortage := self._serve_one(caller):
                    unlucky.append((caller, shortage))
        finally:
            self._is_serving = False
            for caller, shortage in unlucky:
                self._enqueue(caller, shortage)

    def serve_after_step(self) -> None:
        """For use inside a step, where taking blocks could not submit an event."""
        if self._sizes:
            self._host.stale[self] = None

    def wake_all(self) -> None:
        """Has every caller try again by itself, so that each gets the error of a pool or cache that has ended."""
        for callers in self._by_size.values():
            for caller in callers:
                self._host.waits.wake(caller)

    def _publish(self) -> None:
        self.serve()

    @contextmanager
    def _calling(self, take: Callable[[], T | Shortage]) -> Generator[_Caller[T]]:
        caller, has_returned = _Caller(next(self._serials), take), False
        try:
            yield caller
            has_returned = True
        finally:
            with self._host.lock:
                self._dequeue(caller)
                if caller.taken is not None and not has_returned:  # It was cancelled after it had been served.
                    self._give_back(caller.taken)

    def _try(self, caller: _Caller[T]) -> bool:
        if caller.taken is None:
            self._dequeue(caller)
            if isinstance(taken := caller.take(), Shortage):
                self._enqueue(caller, taken)
            else:
                caller.taken = taken
        return caller.taken is not None

    def _serve_one(self, caller: _Caller[T]) -> Shortage | None:
        self._dequeue(caller)
        try:
            if isinstance(taken := caller.take(), Shortage):
                return taken
            caller.taken = taken
        except Exception:  # The caller tries again when it wakes, and so gets the error on its own thread.
            pass
        self._host.waits.wake(caller)
        return None

    def _enqueue(self, caller: _Caller[T], shortage: Shortage) -> None:
        self._dequeue(caller)
        caller.shortage = shortage
        if shortage.blocks not in self._by_size:
            self._by_size[shortage.blocks] = OrderedDict()
            insort(self._sizes, shortage.blocks)
        self._by_size[shortage.blocks][caller] = None
        if shortage.missing_hash is not None:
            self._by_hash.setdefault(shortage.missing_hash, {})[caller] = None

    def _dequeue(self, caller: _Caller[T]) -> None:
        if caller.shortage is None:
            return
        (size, missing_hash), caller.shortage = caller.shortage, None
        del self._by_size[size][caller]
        if not self._by_size[size]:
            del self._by_size[size], self._sizes[bisect_right(self._sizes, size) - 1]
        if missing_hash is not None:
            del self._by_hash[missing_hash][caller]
            if not self._by_hash[missing_hash]:
                del self._by_hash[missing_hash]
