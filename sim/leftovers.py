"""The progress invariants: once faults stop, all work ends, and every block and all load comes back."""

# pyright: reportPrivateUsage=false

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ..events.peers import name_of
from ..fsm.builtin import BUILT_IN
from ..fsm.group.group import GROUP
from ..fsm.group.rank import IDLE, RANK
from ..fsm.machine import Machine
from ..fsm.request.office import OFFICE
from ..fsm.room.hold import HOLD, QUARANTINED, Hold
from ..fsm.router.router import ROUTER
from ..fsm.table import Entity
from ..fsm.worker.registration import REGISTERED, REGISTERING, REGISTRATION, Registration
from ..fsm.worker.worker import DRAINING, INITIAL, WORKER, Worker
from .driver import SimNode
from .wire import Wire

Leftover = tuple[SimNode, Machine[Any], Entity[Any]]


def unfinished(nodes: Mapping[str, SimNode], wire: Wire, *, users_too: bool = False) -> Iterator[Leftover]:
    """Entities that still wait for something that should come."""
    for node in nodes.values():
        if node.driver.dead or node._host.closed:
            continue
        for population in node._host.engine.populations.values():
            machine = population.machine
            for entity in population.open.values():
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
    node: SimNode, machine: Machine[Any], entity: Entity[Any], nodes: Mapping[str, SimNode], wire: Wire
) -> bool:
    if machine is OFFICE:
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
        hold: Hold = entity.data
        # Without a fence, only a writer that is gone, or whose write failed, has no way to give proof.
        in_doubt = (node.peer, hold.ticket) in wire.in_doubt
        return hold.proof == "drain" and (in_doubt or not any(is_alive(w, nodes) for w in hold.writers))
    return False


def is_alive(peer: str, nodes: Mapping[str, SimNode]) -> bool:
    node = nodes.get(name_of(peer))
    return (
        node is not None and peer in (node.peer, node._host.office) and not node.driver.dead and not node._host.closed
    )


def _is_open_at(peer: str, machine: Machine[Any], key: str, nodes: Mapping[str, SimNode]) -> bool:
    entity = nodes[name_of(peer)]._host.engine.get(machine, key) if is_alive(peer, nodes) else None
    return entity is not None and not machine.states[entity.state].final


def _coordinates_at(node: SimNode, address: str) -> bool:
    return node.address == address and not node._host.closed and node._host.ledger is not None


def _is_known_to_coordinator(registration: Entity[Any], nodes: Mapping[str, SimNode]) -> bool:
    coordinator: str = registration.data.coordinator
    if not is_alive(coordinator, nodes):
        return False
    engine = nodes[name_of(coordinator)]._host.engine
    member = engine.populations[WORKER.name if registration.data.endpoint else ROUTER.name].open.get(registration.key)
    return member is not None and member.failure is None


def _registration_of(member: Entity[Any], nodes: Mapping[str, SimNode]) -> Entity[Registration] | None:
    if not is_alive(member.data.peer, nodes):
        return None
    registration = nodes[name_of(member.data.peer)]._host.engine.get(REGISTRATION, member.key)
    return registration if registration and registration.state == REGISTERED else None


def _is_as_it_says(worker: Entity[Worker], nodes: Mapping[str, SimNode]) -> bool:
    """Only its own word keeps it from being normal. A stall may last: it can be the engine that a test leaves idle."""
    registration = _registration_of(worker, nodes)
    if registration is None or worker.state in (INITIAL, DRAINING) or worker.data.silence is not None:
        return False
    return worker.data.condition == registration.data.condition and worker.state == worker.data.status()
