"""The queue of callers that wait for blocks. Freed blocks go to the callers that fit, and the others are not woken."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from ..core import Host, Waiting, awaitable, blocking

T = TypeVar("T")
_Need = tuple[int, int]
"""The `blocks` and `prefix` of a shortage."""


class Shortage(NamedTuple):
    """The reason why a caller did not get its blocks."""

    blocks: int
    """The caller cannot succeed until this many blocks are available."""
    prefix: int = 0
    """The last hash of the cached blocks that the caller would share. Of callers with the same `prefix` and `blocks`,
    either all fit or none does.
    """
    missing_hash: int | None = None
    """The caller needs fewer blocks once a block with this hash is cached."""


@dataclass(slots=True, eq=False)
class _Caller(Generic[T]):
    """A thread or a task that waits for blocks."""

    serial: int
    take: Callable[[], T | Shortage]
    taken: T | None = None
    shortage: Shortage | None = None
    """What the caller lacks while it is queued, and otherwise None."""


class BlockQueue(Generic[T]):
    """The callers that wait for one allocator's or cache's blocks. Of those that fit, the earliest is served first."""

    def __init__(self, host: Host, available: Callable[[], int], give_back: Callable[[T], None]) -> None:
        self._host = host
        self._available = available
        self._give_back = give_back
        self._serials = count()
        self._by_need: dict[_Need, OrderedDict[_Caller[T], None]] = {}
        self._needs: list[_Need] = []
        """The keys of `_by_need`, in rising order."""
        self._by_hash: dict[int, dict[_Caller[T], None]] = {}
        self._is_serving = False

    def take(self, take: Callable[[], T | Shortage], timeout: float | None) -> T | None:
        """Call `take` until it gets its blocks, and return them, or None if the time runs out.

        `take` runs under the node's lock, on the thread that has made blocks available.
        """
        self._host.driver.note_poll()
        if timeout != 0:
            return self._wait(take, timeout)
        with self._host.lock:
            return None if isinstance(taken := take(), Shortage) else taken

    @blocking
    def _wait(self, take: Callable[[], T | Shortage], timeout: float | None) -> Waiting[T | None]:
        caller, has_returned = _Caller(next(self._serials), take), False
        try:
            yield self._host.until(caller, partial(self._try, caller), timeout)
            has_returned = True
        finally:
            with self._host.lock:
                self._dequeue(caller)
                if caller.taken is not None and not has_returned:  # It was cancelled after it had been served.
                    self._give_back(caller.taken)
        return caller.taken

    take_async = awaitable(_wait)

    def serve(self, cached: Iterable[int] = ()) -> None:
        """Give blocks to the callers that now fit. `cached` are the hashes that have just entered the cache."""
        for block_hash in cached if self._by_hash else ():
            for caller in list(self._by_hash.get(block_hash, ())):
                self._enqueue(caller, Shortage(0))
        if self._is_serving or not self._needs:
            return
        fitting = self._needs[: bisect_left(self._needs, (self._available() + 1,))]
        heapify(heads := [(self._first(need).serial, need) for need in fitting])
        self._is_serving = True
        try:
            while heads:
                _, need = heappop(heads)
                if need in self._by_need and need[0] <= self._available():
                    self._serve_one(caller := self._first(need))
                    # If it is still first, the others with its need would not fit either.
                    if need in self._by_need and (following := self._first(need)) is not caller:
                        heappush(heads, (following.serial, need))
        finally:
            self._is_serving = False

    def serve_after_step(self) -> None:
        """Serve the callers after the current step, because taking blocks may submit an event."""
        if self._needs:
            self._host.to_refresh[self.serve] = None

    def wake_all(self) -> None:
        """Wake every caller to try again by itself, so that each gets the error of a pool or cache that has ended."""
        for callers in self._by_need.values():
            for caller in callers:
                self._host.waits.wake(caller)

    def _try(self, caller: _Caller[T]) -> bool:
        """Try to take the caller's blocks on its own thread, and queue it if that fails. Return whether it has them."""
        if caller.taken is None:
            self._dequeue(caller)
            if isinstance(taken := caller.take(), Shortage):
                self._enqueue(caller, taken)
            else:
                caller.taken = taken
        return caller.taken is not None

    def _first(self, need: _Need) -> _Caller[T]:
        return next(iter(self._by_need[need]))

    def _serve_one(self, caller: _Caller[T]) -> None:
        """Try to take blocks for a sleeping caller, and wake it unless it has to go on waiting."""
        try:
            if isinstance(taken := caller.take(), Shortage):
                return self._enqueue(caller, taken)
            caller.taken = taken
        except Exception:  # The caller tries again when it wakes, and so gets the error on its own thread.
            pass
        self._dequeue(caller)
        return self._host.waits.wake(caller)

    def _enqueue(self, caller: _Caller[T], shortage: Shortage) -> None:
        if caller.shortage == shortage:
            return
        self._dequeue(caller)
        caller.shortage, need = shortage, shortage[:2]
        if need not in self._by_need:
            self._by_need[need] = OrderedDict()
            insort(self._needs, need)
        self._by_need[need][caller] = None
        if shortage.missing_hash is not None:
            self._by_hash.setdefault(shortage.missing_hash, {})[caller] = None

    def _dequeue(self, caller: _Caller[T]) -> None:
        if caller.shortage is None:
            return
        need, missing_hash, caller.shortage = caller.shortage[:2], caller.shortage.missing_hash, None
        del self._by_need[need][caller]
        if not self._by_need[need]:
            del self._by_need[need], self._needs[bisect_left(self._needs, need)]
        if missing_hash is not None:
            del self._by_hash[missing_hash][caller]
            if not self._by_hash[missing_hash]:
                del self._by_hash[missing_hash]
