"""The base classes of the objects that users hold."""

from abc import ABC, abstractmethod
from functools import partial
from types import TracebackType
from typing import Generic, Self, TypeVar

from ..core import Host
from ..core.driver import NO_SOCKET

T = TypeVar("T", covariant=True)
U = TypeVar("U")


class Handle(Generic[T]):
    """A public object that other parts of the library also work with.

    It shows users only the public calls. All that the library shares is in its implementation, which `impl_of` returns.
    """

    _impl: T

    @staticmethod
    def __impl_of__(handle: "Handle[U]") -> U:
        """Return the implementation behind a public object. It is defined here because `_impl` is private."""
        return handle._impl


impl_of = Handle.__impl_of__


def host_of(node: object) -> Host:
    """Return the host of a user's `Node`, and raise `TypeError` for anything else."""
    if not isinstance(host := getattr(node, "_impl", None), Host):
        raise TypeError(f"node must be a Node, not {node!r}")
    return host


def check_listens(host: Host) -> Host:
    """Return the host, or raise `ValueError` if its node has no socket."""
    if not host.driver.address:
        raise ValueError(NO_SOCKET)
    return host


class Scoped(ABC):
    """An object that works in a `with` block and in an `async with` block."""

    def __enter__(self) -> Self:
        """Return this object."""
        return self

    @abstractmethod
    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None: ...

    async def __aenter__(self) -> Self:
        """Return this object."""
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.__exit__(kind, error, traceback)  # It awaits nothing, so no cancellation can cut it short.


class Closable(Scoped):
    """An object that is closed at the end of its `with` or `async with` block."""

    @abstractmethod
    def close(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()


class AsyncClosable(Closable):
    """An object whose `close` waits, and which therefore also has `aclose`."""

    _host: Host

    @abstractmethod
    def close(self, timeout: float | None = 5) -> None: ...

    async def aclose(self, timeout: float | None = 5) -> None:
        """The awaitable twin of `close`. It runs to its end on a thread, and holds back a cancellation until then."""
        await self._host.driver.in_thread(partial(self.close, timeout))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self.aclose()
