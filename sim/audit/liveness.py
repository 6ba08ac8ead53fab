"""The liveness invariants: once faults stop, all work ends, and all blocks and load come back."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...events.peers import name_of
from ...fsm import Entity, Machine
from ...fsm.group.group import GROUP
from ...fsm.group.rank import IDLE, RANK
from ...fsm.room.hold import HOLD, QUARANTINED, HoldData
from ...fsm.serving.coordinator import COORDINATOR
from ...fsm.serving.registration import REGISTERED, REGISTERING, REGISTRATION, RegistrationData
from ...fsm.serving.router import ROUTER
from ...fsm.serving.worker import DRAINING, INITIAL, WORKER, WorkerData
from ...runtime import Node
from ...runtime.handles import host_of
from ...runtime.serving.leader_tracker import LeaderTracker
from ...runtime.serving.service import ServingService
from ..data_plane import SimDataPlane
from ..driver import driver_of


class Unfinished(NamedTuple):
    """An entity that still waits for something."""

    node: Node
    machine: Machine[Any]
    entity: Entity[Any]


def unfinished(nodes: Mapping[str, Node], data_plane: SimDataPlane, *, users_too: bool = False) -> Iterator[Unfinished]:
    """Yield the entities of built-in machines that still wait for something that should come.

    With `users_too`, also yield the entities of users' machines that have a deadline or an unanswered message.
    """
    for node in filter(_is_running, nodes.values()):
        for store in host_of(node).engine.stores.values():
            machine = store.machine
            for entity in store.open.values():
                state = machine.states[entity.state]
                if machine.is_built_in:
                    waits = not state.final and not _may_stay(node, machine, entity, nodes, data_plane)
                else:
                    waits = users_too and not state.final and machine.tree.can_change(entity.state)
                if waits:
                    yield Unfinished(node, machine, entity)


def describe(stuck: Unfinished) -> str:
    """Return a sentence that says where an entity is and what it waits for."""
    node, machine, entity = stuck
    waits_for = machine.states[entity.state].waits_for or "its next event"
    return f"{machine.name} {entity.key} on {driver_of(node).name} is {entity.state}, and waits for {waits_for}"


def _may_stay(
    node: Node, machine: Machine[Any], entity: Entity[Any], nodes: Mapping[str, Node], data_plane: SimDataPlane
) -> bool:
    """Return whether an entity of a built-in machine may stay in its unfinished state for ever."""
    if machine is COORDINATOR:
        return True
    if machine is WORKER:
        return _matches_own_report(entity, nodes)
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
        in_doubt = (node.peer, hold.ticket) in data_plane.in_doubt
        return hold.proof == "drain" and (in_doubt or not any(running_node(w, nodes) for w in hold.writers))
    return False


def _is_running(node: Node) -> bool:
    return (host := host_of(node)).is_active and not (host.is_closed or driver_of(node).dead)


def _leaders_of(node: Node) -> LeaderTracker:
    return host_of(node).service(ServingService).leaders


def running_node(peer: str, nodes: Mapping[str, Node]) -> Node | None:
    """Return the running node that is this peer, or that hosts the coordinator with this id."""
    candidates = [nodes[name]] if (name := name_of(peer)) in nodes else nodes.values()
    return next((node for node in candidates if peer in (node.peer, _leaders_of(node).own) and _is_running(node)), None)


def _entity_at(peer: str, machine: Machine[Any], key: str, nodes: Mapping[str, Node]) -> Entity[Any] | None:
    node = running_node(peer, nodes)
    return None if node is None else host_of(node).engine.get(machine, key)


def _is_open_at(peer: str, machine: Machine[Any], key: str, nodes: Mapping[str, Node]) -> bool:
    entity = _entity_at(peer, machine, key, nodes)
    return entity is not None and not machine.states[entity.state].final


def _coordinates_at(node: Node, target: str) -> bool:
    """Return whether the node hosts a coordinator, and is among the names or addresses in `target`."""
    is_named = {node.address, node.name} & set(target.split(","))
    return bool(is_named) and not host_of(node).is_closed and _leaders_of(node).has_coordinator


def _is_known_to_coordinator(registration: Entity[Any], nodes: Mapping[str, Node]) -> bool:
    machine = WORKER if registration.data.endpoint else ROUTER
    return _is_open_at(registration.data.coordinator, machine, registration.key, nodes)


def _registration_of(member: Entity[Any], nodes: Mapping[str, Node]) -> Entity[RegistrationData] | None:
    """Return the member's side of a worker's or router's registration, if that side is registered."""
    registration = _entity_at(member.data.peer, REGISTRATION, member.key, nodes)
    return registration if registration and registration.state == REGISTERED else None


def _matches_own_report(worker: Entity[WorkerData], nodes: Mapping[str, Node]) -> bool:
    """Return whether the coordinator's view of a worker matches what the worker reports about itself.

    A stalled worker counts as matching, because a test may leave its engine idle.
    """
    registration = _registration_of(worker, nodes)
    if registration is None or worker.state in (INITIAL, DRAINING) or worker.data.silence is not None:
        return False
    return worker.data.condition == registration.data.condition and worker.state == worker.data.status()
