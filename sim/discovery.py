"""Simulated discovery. Every node of a world has it, and it has no outages."""

from collections import defaultdict
from collections.abc import Callable

from ..transports.discovery import Listing
from .scheduler import Process, Scheduler


class Registry:
    """The simulated discovery server."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.listings = defaultdict[str, dict[Process, Listing]](dict)
        """By name, what each process has published."""
        self.watchers = defaultdict[str, dict[Process, Callable[[set[str]], None]]](dict)
        """By name, the processes that have looked it up, each with its callback for changes."""


class SimDiscovery:
    """One node's `Discovery` client for the registry."""

    def __init__(self, registry: Registry, process: Process) -> None:
        self._registry = registry
        self._process = process
        self._name = ""
        self._on_change: Callable[[set[str]], None] = lambda names: None

    def start(self, on_change: Callable[[set[str]], None]) -> None:
        self._on_change = on_change

    def publish(self, listing: Listing | None) -> None:
        registry = self._registry
        if listing is None:
            registry.listings[self._name].pop(self._process, None)
        else:
            self._name = listing.name
            registry.listings[self._name][self._process] = listing
        for watcher, on_change in registry.watchers[self._name].items():
            registry.scheduler.at(registry.scheduler.now, watcher, on_change, {self._name})

    def locate(self, name: str) -> str | None:
        self._registry.watchers[name][self._process] = self._on_change
        return self._address_of(name)

    def addresses(self) -> dict[str, str]:
        return {name: address for name in sorted(self._registry.listings) if (address := self._address_of(name))}

    def close(self) -> None:
        self.publish(None)

    def _address_of(self, name: str) -> str | None:
        living = [listing for process, listing in self._registry.listings[name].items() if not process.dead]
        return max(living, key=Listing.precedence).address if living else None
