"""A worker, which is an engine's side of the cluster: it registers, reports its health, and takes assignments."""

from collections.abc import Iterable
from typing import Any

from msgspec import ValidationError, convert
from msgspec.structs import asdict, replace

from ...events.event import Message
from ...events.peers import check_name
from ...events.text import loggable
from ...events.tiers import TIERS, Tier
from ...fsm.cache.tiers import MAX_REPORTED_BLOCKS
from ...fsm.serving.assignment import ASSIGNMENT, AssignmentData
from ...fsm.serving.registration import REGISTRATION, Change
from ...fsm.serving.router_protocol import Outcome
from ...fsm.serving.unlogged_messages import CacheWanted, Probe, Pulse
from ...fsm.serving.worker_protocol import Device, Endpoint, Role, RoomSource, WorkerStatus
from ...fsm.table import NEW, Entity
from ...transports.address import split_address
from ..handles import Changes, check_hashes, check_id, check_ids, check_int, check_listens, host_of
from ..node import Node
from ..rooms.service import RoomService
from .assignment import Assignment, AssignmentTable, WaitsFor
from .cache_reports import CacheReporter
from .client import CoordinatorClient
from .name_clashes import report_clash
from .service import ServingService, check_role

MAX_MODELS = 1000
QUARANTINE_SHARE = 0.5
"""A worker is abnormal while more than this share of one of its pools is in quarantine."""


class Worker(CoordinatorClient):
    """An engine's side of the cluster: it gets assignments from a coordinator, and reports on them.

    It registers in the background, and again if the coordinator retires it or restarts without resuming.

    An *instance* is a set of workers that run one model together, and each of those is an *endpoint*. By default, the
    node is the instance and its ranks are the endpoints. The first rank of each data-parallel group takes requests, and
    the others are *headless* followers.

    Args:
        node: The node to live on. Several workers may share one, if their names or their roles differ.
        role: `"encode"`, `"prefill"`, `"decode"` or `"union"`.
        coordinator: The coordinator's address, or its name if the node has discovery. Without discovery, list a
            leader and its standbys with commas between their addresses.
        started: Pass False to get no work until you call `start`.
        max_requests: The most requests that it takes at once. While it has that many, further ones go to other
            workers or wait at the coordinator. By default there is no limit.
        block_tokens: The tokens in one block of its cache. `report_cache` needs this.
        models: Up to 1,000 names under which it serves its model. By default it gets requests for any model.
        kv_format: A label for all that must be equal on two engines that exchange KV. Prefill and decode workers are
            paired only if their labels are equal, or one has none.
        can_prefill: Whether this decode worker can compute a prompt itself. It may then get a request without a
            prefill worker and without a room, if that request's `disaggregate` allows it.
        host: The host of the engine's server, by default the node's. This and the two ports are for routers to
            read; the library never connects to them.
        port: The port of the engine's server.
        management_port: The port of the engine's management interface.
        replica: Which of the data-parallel engines behind `port` it is, counted from 0. A router names that one in its
            request.
        devices: The accelerators that it runs on, also for routers to read.
        instance: The name of its instance, by default the node's.
        endpoint_id: Its number within the instance, by default the node's rank.
        headless: Whether it takes no requests itself. By default it follows from the node's rank.
        followers: How many headless endpoints of the instance must be normal before this one gets work. By default,
            all of the node's.

    Raises:
        ValueError: The node already has a worker with this name and role.
        RuntimeError: The node is closed, or is a standby.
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
        models: Iterable[str] = (),
        kv_format: str | None = None,
        can_prefill: bool = False,
        host: str | None = None,
        port: int | None = None,
        management_port: int | None = None,
        replica: int | None = None,
        devices: Iterable[Device] = (),
        instance: str | None = None,
        endpoint_id: int | None = None,
        headless: bool | None = None,
        followers: int | None = None,
    ) -> None:
        self._host = check_listens(host_of(node))
        self._rooms = self._host.service(RoomService)
        layout, service = self._rooms.layout, self._host.service(ServingService)
        instance = node.name if instance is None else check_name(instance, "an instance")
        id = layout.rank if endpoint_id is None else check_int(endpoint_id, "endpoint_id")
        self.endpoint = Endpoint(
            name=instance if endpoint_id is None and layout.world_size == 1 else f"{instance}:{id}",
            role=check_role(role),
            instance=instance,
            source=RoomSource(self._rooms.leader or node.peer, layout.group if layout.groups > 1 else None),
            id=id,
            headless=layout.rank != layout.ranks_of(layout.group)[0] if headless is None else bool(headless),
            followers=layout.world_size - layout.groups if followers is None else check_int(followers, "followers"),
            host=split_address(node.address)[0] if host is None else check_id(host, "host"),
            port=_port(port, "port"),
            management_port=_port(management_port, "management_port"),
            max_requests=None if max_requests is None else check_int(max_requests, "max_requests", 1),
            block_tokens=None if block_tokens is None else check_int(block_tokens, "block_tokens", 1),
            replica=None if replica is None else check_int(replica, "replica"),
            models=check_ids(models, "models", MAX_MODELS),
            kv_format=None if kv_format is None else check_id(kv_format, "kv_format"),
            can_prefill=bool(can_prefill),
        )
        """How routers see this worker."""
        self._changes: Changes[Assignment] = Changes(self._host)
        self._table = AssignmentTable(self._host, self._rooms, service.payloads, self.endpoint.name, self._changes)
        self._cache = CacheReporter(self._send_unlogged)
        self._superseded_by = ""
        self._trouble: str | None = None
        own_devices: tuple[Device, ...] = ()
        for device in devices:
            own_devices = _with_device(own_devices, device)
        status = WorkerStatus(1, bool(started), devices=own_devices)
        with self._host.lock:
            others = (other.endpoint for other in service.open_handles if isinstance(other, Worker))
            if any(other.name == self.endpoint.name and other.role == role for other in others):
                raise ValueError(f"{node.name} has a {role} worker {self.endpoint.name}; set instance= or endpoint_id=")
            self._register(coordinator, self.endpoint, status, {ASSIGNMENT: self._assignment_changed})
            service.on_heartbeat[self] = self._check_health

    # Work

    def changes(self, timeout: float | None = 0) -> list[Assignment]:
        """Return the assignments that need the engine's attention.

        An assignment is listed when it is new and when it has ended. It is also listed when its sender is ready for
        blocks, and when one of its rooms has ended or has become releasable. When the worker stops, one call returns
        at once, even with an empty list.

        Args:
            timeout: The seconds to wait if there is none yet, or None for no limit.

        Raises:
            RuntimeError: The node has closed, and no change is left to report.
        """
        return self._changes.take(timeout)

    async def changes_async(self, timeout: float | None = 0) -> list[Assignment]:
        """The awaitable twin of `changes`."""
        return await self._changes.take_async(timeout)

    def progress(self) -> None:
        """Note that the engine has taken a step. Call it on each step; it costs one addition.

        A worker that has work and makes no progress for the coordinator's `stall_timeout` becomes abnormal.
        """
        self._table.steps += 1

    def report_cache(self, *, stored: Iterable[int] = (), evicted: Iterable[int] = (), tier: Tier = "device") -> None:
        """Tell the coordinator which blocks have entered and left the engine's cache, for routing by cache.

        Args:
            stored: The hashes of the blocks that have entered it, up to 750,000.
            evicted: The hashes of the blocks that have left it, up to 750,000. These are applied first.
            tier: `"device"`, `"host"` or `"disk"`.

        Raises:
            ValueError: The worker was made without `block_tokens`, or a list has too many hashes.
        """
        if tier not in TIERS:
            raise ValueError(f"tier is one of {', '.join(TIERS)}, not {tier!r}")
        self._block_tokens()
        stored = check_hashes(stored, "stored", MAX_REPORTED_BLOCKS)
        evicted = check_hashes(evicted, "evicted", MAX_REPORTED_BLOCKS)
        with self._host.lock:
            if self._host.is_running():
                self._cache.report(tier, stored, evicted)
                self._host.driver.flush_sends()

    def estimate_cache(self, tokens: int) -> None:
        """Have the coordinator estimate the engine's cache, for an engine that cannot report all of it.

        The coordinator forgets its earlier estimate. It then takes the latest prompts that it sends to this worker as
        cached, beside what `report_cache` says.

        Args:
            tokens: The size of the engine's cache. Pass 0 once the reports are complete.

        Raises:
            ValueError: The worker was made without `block_tokens`.
        """
        blocks = check_int(tokens, "tokens") // self._block_tokens()
        with self._host.lock:
            if self._host.is_running():
                self._cache.estimate(blocks)
                self._host.driver.flush_sends()

    def _block_tokens(self) -> int:
        if self.endpoint.block_tokens is None:
            raise ValueError("a worker that reports its cache needs block_tokens=")
        return self.endpoint.block_tokens

    # Status

    @property
    def stopped(self) -> bool:
        """Whether the worker has been closed, or has finished draining."""
        self._host.driver.note_poll()
        with self._host.lock:
            return self._has_left()

    def start(self) -> None:
        """Begin to take work. Call it once the engine is ready, on a worker that was made with `started=False`."""
        self._change(started=True)

    def pause(self) -> None:
        """Take no new work until `resume`. The work that the worker has goes on."""
        self._change(paused=True)

    def resume(self) -> None:
        """Take new work again, after `pause`."""
        self._change(paused=False)

    def drain(self) -> None:
        """Take no new work, and stop once the work that the worker has is done. Keep serving until it is `stopped`."""
        self._change(draining=True)

    def report_trouble(self, reason: object | None) -> None:
        """Mark the worker as abnormal, so that it gets no new work. The work that it has goes on.

        Args:
            reason: What is wrong, or None once all is well again.
        """
        self._trouble = None if reason is None else loggable(reason) or "it gave no reason"
        self._check_health()

    @property
    def devices(self) -> tuple[Device, ...]:
        """The accelerators that the worker runs on."""
        return self._registration.data.condition.devices

    def add_device(self, device: Device) -> Outcome:
        """Add a `device`, and return `"applied"`, or `"repeat"` if the worker already has it.

        Raises:
            ValueError: The worker has a different device with the same id.
        """
        with self._host.lock:
            return "applied" if self._change(devices=_with_device(self.devices, device)) else "repeat"

    def remove_device(self, id: int) -> Outcome:
        """Remove the device with this `id`, and return `"applied"`, or `"unknown"` if there is none."""
        id = check_int(id, "a device's id")
        with self._host.lock:
            return "applied" if self._change(devices=tuple(d for d in self.devices if d.id != id)) else "unknown"

    def __repr__(self) -> str:
        return f"<Worker {self.endpoint.name}, {self.endpoint.role}: {self._registration.state}>"

    def _change(self, **changes: Any) -> bool:
        """Change the status that the worker reports, and return whether anything changed."""
        with self._host.lock:
            registration = self._registration
            old = registration.data.condition
            new = replace(old, **changes)
            if new == old or self._has_left() or not self._host.is_running():
                return False
            self._host.submit(REGISTRATION, registration.key, Change(replace(new, serial=old.serial + 1)))
            return True

    def _check_health(self) -> None:
        with self._host.lock:
            trouble = self._trouble
            if trouble is None and (self._host.log_writer.error or self._host.deposed):
                trouble = "its log cannot be written"
            for pool, blocks in self._rooms.quarantined_blocks().items():
                if trouble is None and blocks > QUARANTINE_SHARE * pool.blocks:
                    trouble = f"over {QUARANTINE_SHARE:.0%} of pool {pool.name!r} is in quarantine"
            self._change(trouble=trouble)

    def _refresh(self) -> None:
        super()._refresh()
        if self._cache.wanted_by != self._registration.key:
            self._cache.wanted_by = None

    def _hear(self, message: Message, now: float) -> None:
        key = self._registration.key
        if isinstance(message, CacheWanted) and message.worker == key:
            self._cache.report_whole(message, now)
        elif isinstance(message, Probe):
            if message.superseded_by not in ("", self._superseded_by):
                self._superseded_by = message.superseded_by
                report_clash(self._host, self.endpoint, self._host.peer, message.superseded_by)
            causes = {assignment.waits_for() for assignment in self._table.unfinished.values()}
            is_waiting, has_unread = causes - {WaitsFor.BLOCKS} == {WaitsFor.OTHER_WORKER}, self._changes.has_any()
            self._send_unlogged(Pulse(key, message.beat, self._table.steps, is_waiting, has_unread, self._cache.serial))

    def _assignment_changed(self, before: Entity[AssignmentData], after: Entity[AssignmentData]) -> None:
        if before.state == NEW:
            assign = after.data.assign
            if assign is not None and assign.worker == self._registration.key:
                Assignment(self._table, after, assign)  # It enters itself in the table.
        elif assignment := self._table.unfinished.get(after.key):
            assignment.entity_changed(after)


def _port(port: int | None, what: str) -> int | None:
    if port is not None and (port := check_int(port, what, 1)) > 65_535:
        raise ValueError(f"{what} must be from 1 to 65535, not {port}")
    return port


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
