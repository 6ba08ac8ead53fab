"""Finding other nodes by name, and listing this one under its own."""

from ...events.peers import address_of, is_name, is_peer
from ...transports.address import split_address
from ...transports.discovery import Discovery, Listing
from .host import Host
from .service import Service

_NAMES_REMEMBERED = 16_384


class NameResolver(Service):
    """Turns names into addresses, through discovery if the node has it.

    Args:
        name: The name to list the node under, or None to leave it unlisted.
    """

    def __init__(self, host: Host, discovery: Discovery | None, name: str | None) -> None:
        super().__init__()
        self.discovery = discovery
        self._host = host
        self._name = name
        self._resolved: dict[str, str | None] = {}
        """Each name that we have sent to, and its address at that time."""

    def start(self) -> None:
        driver = self._host.driver
        if self.discovery is not None and self._name is not None:
            self.discovery.publish(Listing(self._name, driver.incarnation, driver.address, self._host.epoch))

    def step_down(self) -> None:
        if self.discovery is not None:
            self.discovery.publish(None)

    def close(self) -> None:
        if self.discovery is not None:
            self.discovery.close()

    def check_target(self, target: object, what: str, *, several: bool = False) -> None:
        """Raise unless `target` is an address, a peer, or a name that can be resolved. `several` allows commas."""
        if not isinstance(target, str):
            raise TypeError(f"{what} is an address, such as node.address, not {target!r}")
        for one in target.split(",") if several and not is_peer(target) else [target]:
            if not is_name(one):
                split_address(address_of(one))
            elif self.discovery is None:
                raise ValueError(
                    f"{what}: an address looks like tcp://127.0.0.1:7000; to find {one!r} by name, pass discovery="
                )

    def resolve(self, to: str) -> str | None:
        """Return where a message for `to` should go, or None for a name that no node has at present."""
        if self.discovery is None or not is_name(to):
            split_address(address_of(to))
            return to
        if len(self._resolved) >= _NAMES_REMEMBERED:
            self._resolved.clear()
        address = self._resolved[to] = self.discovery.locate(to)
        return address

    def names_at(self, address: str) -> list[str]:
        return [name for name, found in self._resolved.items() if found == address]

    def names_changed(self, names: set[str]) -> None:
        """Re-send at once the messages that may be for these names, if one has moved. Discovery calls this."""
        host, discovery = self._host, self.discovery
        assert discovery is not None
        with host.lock:
            used = names & self._resolved.keys()
            if host.is_running() and any(discovery.locate(name) not in (None, self._resolved[name]) for name in used):
                machines = [machine.name for service in host.services.values() for machine in service.pending_addresses]
                with host.step() as step:
                    host.engine.timers.resend_now(machines, step.now)
