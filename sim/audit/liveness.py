"""The progress invariants: once faults stop, all work ends, and every block and all load comes back."""

# pyright: reportPrivateUsage=false

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ...events.peers import name_of
from ...fsm.group.group import GROUP
from ...fsm.group.rank import IDLE, RANK
from ...fsm.machine import Machine
from ...fsm.room.hold import HOLD, QUARANTINED, HoldData
from ...fsm.serving.coordinator import COORDINATOR
from ...fsm.serving.registration import REGISTERED, REGISTERING, REGISTRATION, RegistrationData
from ...fsm.serving.router import ROUTER
from ...fsm.serving.worker import DRAINING, INITIAL, WORKER, WorkerData
from ...fsm.table import Entity
from ...runtime.services import BUILT_IN
from ..data_plane import SimDataPlane
from ..driver import SimNode

Leftover = tuple[SimNode, Machine[Any], Entity[Any]]


def unfinished(nodes: Mapping[str, SimNode], wire: SimDataPlane, *, users_too: bool = False) -> Iterator[Leftover]:
    """Entities that still wait for something that should come."""
    for node in nodes.values():
        if not _is_running(node):
            continue
        for store in node._host.engine.stores.values():
            machine = store.machine
            for entity in store.open.values():
                state = machine.states[entity.state]
                if machine in BUILT_IN:
                    if not state.final and not _may_rest(node, machine, entity, nodes, wire):
                        yield node, machine, entity
                elif users_too and not state.final and (state.deadline != math.inf or state.owes):
                    yield node, machine, entity


def describe(leftover: Leftover) -> str:
    node, machine, entity = leftover
    waits_for = machine.states[entity.state].waits_for or "its next event"
    return f"{machine.name} {entity.key} on {node.driver.name} is {entity.state}, and waits for {waits_for}"


def _may_rest(
    node: SimNode, machine: Machine[Any], entity: Entity[Any], nodes: Mapping[str, SimNode], wire: SimDataPlane
) -> bool:
    if machine is COORDINATOR:
        return True
    if machine is WORKER:
        return _is_as_it_says(entity, nodes)
    if machine is ROUTER:
        return _registration_of(entity, nodes) is not None
    if machine is REGISTRATION:
        if entity.state == REGISTERING:
            return not any(_coordinates_at(other, entity.data.address) for other in nodes.values())
        return entity.state == REGISTERED and _is_known_to_coordinator(entity, nodes)
    if machine is GROUP:
        return all(_is_open_at(peer, RANK, entity.key, nodes) for peer in entity.data.peers)
    if machine is RANK:
        return entity.state == IDLE and _is_open_at(entity.data.leader, GROUP, entity.key, nodes)
    if machine is HOLD and entity.state == QUARANTINED:
        hold: HoldData = entity.data
        # Without a fence, only a writer that is gone, or whose write failed, has no way to give proof.
        in_doubt = (node.peer, hold.ticket) in wire.in_doubt
        return hold.proof == "drain" and (in_doubt or not any(is_alive(w, nodes) for w in hold.writers))
    return False


def is_alive(peer: str, nodes: Mapping[str, SimNode]) -> bool:
    return _node_of(peer, nodes) is not None


def _is_running(node: SimNode) -> bool:
    return not (node.driver.dead or node._host.closed or node._host.is_inert)


def _node_of(peer: str, nodes: Mapping[str, SimNode]) -> SimNode | None:
    candidates = [nodes[name]] if (name := name_of(peer)) in nodes else nodes.values()
    return next((n for n in candidates if peer in (n.peer, n._host.office) and _is_running(n)), None)


def _entity_at(peer: str, machine: Machine[Any], key: str, nodes: Mapping[str, SimNode]) -> Entity[Any] | None:
    node = _node_of(peer, nodes)
    return None if node is None else node._host.engine.get(machine, key)


def _is_open_at(peer: str, machine: Machine[Any], key: str, nodes: Mapping[str, SimNode]) -> bool:
    entity = _entity_at(peer, machine, key, nodes)
    return entity is not None and not machine.states[entity.state].final


def _coordinates_at(node: SimNode, target: str) -> bool:
    is_meant = {node.address, node.name} & set(target.split(","))
    return bool(is_meant) and not node._host.closed and node._host.load_tracker is not None


def _is_known_to_coordinator(registration: Entity[Any], nodes: Mapping[str, SimNode]) -> bool:
    machine = WORKER if registration.data.endpoint else ROUTER
    return _is_open_at(registration.data.coordinator, machine, registration.key, nodes)


def _registration_of(member: Entity[Any], nodes: Mapping[str, SimNode]) -> Entity[RegistrationData] | None:
    registration = _entity_at(member.data.peer, REGISTRATION, member.key, nodes)
    return registration if registration and registration.state == REGISTERED else None


def _is_as_it_says(worker: Entity[WorkerData], nodes: Mapping[str, SimNode]) -> bool:
    """Only its own word keeps it from being normal. A stall may last: it can be the engine that a test leaves idle."""
    registration = _registration_of(worker, nodes)
    if registration is None or worker.state in (INITIAL, DRAINING) or worker.data.silence is not None:
        return False
    return worker.data.condition == registration.data.condition and worker.state == worker.data.status()
