"""Where a message goes when it is for a name, or for a coordinator that may have moved."""

from typing import NamedTuple

from ...events.peers import address_of, is_name, is_peer
from ...fsm.group.barrier_member import BARRIER_MEMBER
from ...fsm.room.receiver import RECEIVER
from ...fsm.serving.assignment import ASSIGNMENT
from ...fsm.serving.registration import REGISTRATION
from ...fsm.serving.router_call import ROUTER_CALL
from ...fsm.serving.router_request import ROUTER_REQUEST
from ...transports.address import split_address
from ...transports.discovery import Discovery
from .host import Host

_SEEKERS = (RECEIVER.name, BARRIER_MEMBER.name, REGISTRATION.name)
MEMBER_MACHINES = (REGISTRATION.name, ASSIGNMENT.name, ROUTER_REQUEST.name, ROUTER_CALL.name)
"""Only a coordinator writes to these."""
_NAMES_REMEMBERED = 16_384


class _Term(NamedTuple):
    epoch: int
    holder: str


class Finder:
    def __init__(self, host: Host, discovery: Discovery | None) -> None:
        self._host = host
        self._discovery = discovery
        self._terms: dict[str, _Term] = {}
        """By office, the highest that we have heard from."""
        self._sought: dict[str, str | None] = {}
        """Each name that we have written to, and where it was."""

    def check(self, target: object, what: str, *, several: bool = False) -> None:
        if not isinstance(target, str):
            raise TypeError(f"{what} is an address, such as node.address, not {target!r}")
        for one in target.split(",") if several and not is_peer(target) else [target]:
            if not is_name(one):
                split_address(address_of(one))
            elif self._discovery is None:
                raise ValueError(
                    f"{what}: an address looks like tcp://127.0.0.1:7000; to find {one!r} by name, pass discovery="
                )

    def route(self, to: str) -> str | None:
        """None for a name that nobody has now. Whatever matters is sent again."""
        if term := self._terms.get(to):
            return term.holder
        if self._discovery is None or not is_name(to):
            split_address(address_of(to))
            return to
        if len(self._sought) >= _NAMES_REMEMBERED:
            self._sought.clear()
        address = self._sought[to] = self._discovery.locate(to)
        return address

    def names_at(self, address: str) -> list[str]:
        return [name for name, found in self._sought.items() if found == address]

    def epoch_of(self, office: str) -> int:
        return self._terms[office].epoch if office in self._terms else 0

    def admits(self, office: str, epoch: int, holder: str, now: float) -> bool:
        """False for a deposed leader. The first word from its successor sends that all that is unanswered."""
        known = self.epoch_of(office)
        if epoch > known:
            self._terms[office] = _Term(epoch, holder)
            if known:
                self._host.engine.timers.resend_now(MEMBER_MACHINES, now)
        # A restored database gives an epoch out again. Its second holder is refused, and the next one is heard.
        return epoch >= known and (not epoch or self._terms[office].holder == holder)

    def names_changed(self, names: set[str]) -> None:
        host, discovery = self._host, self._discovery
        assert discovery is not None
        with host.lock:
            moved = (discovery.locate(name) not in (None, self._sought[name]) for name in names & self._sought.keys())
            if host.is_running() and any(moved):
                host.engine.timers.resend_now(_SEEKERS, now := host.now())
                host.settle(now)
