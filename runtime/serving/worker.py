"""An engine's side of the cluster: it registers, says how it is, and takes assignments."""

# pyright: reportPrivateUsage=false

from collections.abc import Iterable
from typing import Any

from msgspec import ValidationError, convert
from msgspec.structs import asdict, replace

from ...events.event import Message
from ...events.peers import check_name
from ...events.text import loggable
from ...events.tiers import TIERS, Tier
from ...fsm.serving.assignment import ASSIGNMENT, UNFINISHED, AssignmentData
from ...fsm.serving.registration import ACTIVE, REGISTRATION, Change
from ...fsm.serving.router_protocol import Outcome
from ...fsm.serving.unlogged_messages import COORDINATOR_KEY, CacheNews, CacheWanted, Probe, Pulse
from ...fsm.serving.worker_protocol import Device, Endpoint, Role, RoomSource, WorkerStatus
from ...fsm.table import NEW, Entity
from ...transports.address import split_address
from ..handles.changes import Changes
from ..handles.validation import check_hashes, check_id, check_int, check_role
from ..node import Node, host_of
from .assignment import Assignment
from .cache_reports import MAX_REPORTED_BLOCKS, CacheReporter
from .client import Member
from .name_clashes import report_clash

QUARANTINE_SHARE = 0.5
"""Of a pool's blocks. With more than this in quarantine, a worker is abnormal."""


class Worker(Member):
    """One endpoint of an instance. It registers with the coordinator at that address, and again whenever needed.

    By default a node is an instance and its ranks are the endpoints: the first rank of each data-parallel group
    takes requests, and the others are its headless followers.
    """

    def __init__(
        self,
        node: Node,
        role: Role,
        *,
        coordinator: str,
        started: bool = True,
        max_requests: int | None = None,
        block_tokens: int | None = None,
        host: str | None = None,
        port: int | None = None,
        management_port: int | None = None,
        devices: Iterable[Device] = (),
        instance: str | None = None,
        endpoint_id: int | None = None,
        headless: bool | None = None,
        followers: int | None = None,
    ) -> None:
        self._host = host_of(node)
        place = node._desk.place
        instance = node.name if instance is None else check_name(instance, "an instance")
        id = place.rank if endpoint_id is None else check_int(endpoint_id, "endpoint_id")
        self.endpoint = Endpoint(
            name=instance if endpoint_id is None and place.world_size == 1 else f"{instance}:{id}",
            role=check_role(role),
            instance=instance,
            source=RoomSource(node._leader or node.peer, place.group if place.groups > 1 else None),
            id=id,
            headless=place.rank != place.ranks_of(place.group)[0] if headless is None else bool(headless),
            followers=place.world_size - place.groups if followers is None else check_int(followers, "followers"),
            host=split_address(node.address)[0] if host is None else check_id(host, "host"),
            port=_port(port, "port"),
            management_port=_port(management_port, "management_port"),
            max_requests=None if max_requests is None else check_int(max_requests, "max_requests", 1),
            block_tokens=None if block_tokens is None else check_int(block_tokens, "block_tokens", 1),
        )
        self._desk = node._desk
        self._changes: Changes[Assignment] = Changes(self._host)
        self._assignments: dict[str, Assignment] = {}
        self._cache = CacheReporter(self._tell_coordinator)
        self._steps = 0
        self._superseded_by = ""
        self._trouble: str | None = None
        own_devices: tuple[Device, ...] = ()
        for device in devices:
            own_devices = _with_device(own_devices, device)
        condition = WorkerStatus(1, bool(started), devices=own_devices)
        with self._host.lock:
            others = (other.endpoint for other in self._host.on_close if isinstance(other, Worker))
            if any(other.name == self.endpoint.name and other.role == role for other in others):
                raise ValueError(f"{node.name} has a {role} worker {self.endpoint.name}; set instance= or endpoint_id=")
            self._enlist(node, coordinator, self.endpoint, condition, {ASSIGNMENT: self._assignment_changed})
            self._host.each_beat[self] = self._check_health

    # Work

    def changes(self, timeout: float | None = 0) -> list[Assignment]:
        """The assignments that need attention, waiting for one if asked, or until the worker stops.

        One is listed when it is new or has ended, and when a room of its can be sent into, has ended, or has
        become releasable after that.
        """
        return self._changes.take(timeout)

    async def changes_async(self, timeout: float | None = 0) -> list[Assignment]:
        return await self._changes.take_async(timeout)

    def progress(self) -> None:
        """Call it on each step of the engine. A worker that has work and makes no progress turns abnormal."""
        self._steps += 1

    def report_cache(self, *, stored: Iterable[int] = (), evicted: Iterable[int] = (), tier: Tier = "device") -> None:
        """Tells routing which blocks have entered and left that tier, by hash. `evicted` counts first."""
        if tier not in TIERS:
            raise ValueError(f"tier is one of {', '.join(TIERS)}, not {tier!r}")
        if self.endpoint.block_tokens is None:
            raise ValueError("a worker that reports its cache needs block_tokens=")
        stored = check_hashes(stored, "stored", MAX_REPORTED_BLOCKS)
        evicted = check_hashes(evicted, "evicted", MAX_REPORTED_BLOCKS)
        with self._host.lock:
            if self._host.is_running():
                self._cache.report(tier, stored, evicted)
                self._host.driver.flush_sends()

    # Status

    @property
    def stopped(self) -> bool:
        """It has been closed, or has finished draining."""
        self._host.driver.note_poll()
        with self._host.lock:
            return self._registration.state not in ACTIVE

    def start(self) -> None:
        """For a worker made with `started=False`, once its engine is ready."""
        self._change(started=True)

    def pause(self) -> None:
        """No new work until `resume`. What it has goes on."""
        self._change(paused=True)

    def resume(self) -> None:
        self._change(paused=False)

    def drain(self) -> None:
        """No new work, for good. It stops once nothing is reserved on it, so keep serving until `stopped`."""
        self._change(draining=True)

    def report_trouble(self, reason: object | None) -> None:
        """Abnormal for that reason, until this is called with None. What it has goes on."""
        self._trouble = None if reason is None else loggable(reason) or "it gave no reason"
        self._check_health()

    @property
    def devices(self) -> tuple[Device, ...]:
        return self._registration.data.condition.devices

    def add_device(self, device: Device) -> Outcome:
        with self._host.lock:
            return "applied" if self._change(devices=_with_device(self.devices, device)) else "repeat"

    def remove_device(self, id: int) -> Outcome:
        id = check_int(id, "a device's id")
        with self._host.lock:
            return "applied" if self._change(devices=tuple(d for d in self.devices if d.id != id)) else "unknown"

    def __repr__(self) -> str:
        return f"<Worker {self.endpoint.name}, {self.endpoint.role}: {self._registration.state}>"

    def _change(self, **changes: Any) -> bool:
        with self._host.lock:
            registration = self._registration
            old = registration.data.condition
            new = replace(old, **changes)
            if new == old or registration.state not in ACTIVE or not self._host.is_running():
                return False
            self._host.submit(REGISTRATION, registration.key, Change(replace(new, serial=old.serial + 1)))
            return True

    def _check_health(self) -> None:
        with self._host.lock:
            trouble = self._trouble
            if trouble is None and (self._host.log_writer.error or self._host.deposed):
                trouble = "its log cannot be written"
            if trouble is None and (pool := self._desk.pool_quarantined_beyond(QUARANTINE_SHARE)):
                trouble = f"over {QUARANTINE_SHARE:.0%} of pool {pool.name!r} is in quarantine"
            self._change(trouble=trouble)

    def _publish(self) -> None:
        super()._publish()
        if self._cache.wanted_by != self._registration.key:
            self._cache.wanted_by = None
        if self._registration.state not in ACTIVE:
            self._changes.interrupt()

    def _tell_coordinator(self, hint: CacheNews | Pulse) -> None:
        data = self._registration.data
        self._switchboard.hint(data.coordinator or data.address, COORDINATOR_KEY, hint)

    def _hear(self, hint: Message, now: float) -> None:
        key = self._registration.key
        if isinstance(hint, CacheWanted) and hint.worker == key:
            self._cache.report_whole(hint, now)
        elif isinstance(hint, Probe):
            if hint.superseded_by not in ("", self._superseded_by):
                self._superseded_by = hint.superseded_by
                report_clash(self._host, self.endpoint, self._host.peer, hint.superseded_by)
            waiting = {job._waits_for_peer() for job in self._assignments.values()} - {None} == {True}
            self._tell_coordinator(
                Pulse(key, hint.beat, self._steps, waiting, self._changes.has_any(), self._cache.serial)
            )

    def _assignment_changed(self, before: Entity[AssignmentData], after: Entity[AssignmentData]) -> None:
        if before.state == NEW:
            assign = after.data.assign
            if assign is not None and assign.worker == self._registration.key:
                assignment = self._assignments[after.key] = Assignment(self, after, assign)
                self._host.stale[assignment] = None
        elif assignment := self._assignments.get(after.key):
            assignment._entity = after
            if after.state not in UNFINISHED:
                del self._assignments[after.key]
                assignment._stop_expecting_rooms()
                self._host.stale[assignment] = None


def _port(port: int | None, what: str) -> int | None:
    if port is not None and check_int(port, what, 1) > 65_535:
        raise ValueError(f"{what} must be from 1 to 65535, not {port}")
    return port and int(port)


def _with_device(devices: tuple[Device, ...], device: object) -> tuple[Device, ...]:
    if not isinstance(device, Device):
        raise TypeError(f"a device is a Device(id, ...), not {device!r}")
    try:
        device = convert(asdict(device), Device)
    except ValidationError as error:
        raise TypeError(f"{device!r} has a field of the wrong type: {error}") from None
    if device in devices:
        return devices
    if taken := [other for other in devices if other.id == device.id]:
        raise ValueError(f"device {device.id} is already there, as {taken[0]}; remove it first")
    return (*devices, device)
