"""A protocol that the library has never heard of runs on the core, live and simulated."""

import asyncio

import pytest
from dice import MAX_SIDES, SERVER, DiceService, Roll, dice_of
from helpers import eventually

from kvratchet.events import read_log
from kvratchet.runtime import Timeouts
from kvratchet.runtime.node import make_node
from kvratchet.sim import Crash, FaultPlan, InvariantError, World

WITH_DICE = {"_services": [DiceService]}


def test_a_new_protocol_runs_on_live_nodes_and_resumes_from_its_log(tmp_path):
    log = tmp_path / "server.db"
    with make_node("client", services=[DiceService]) as client:
        with make_node("server", log=log, services=[DiceService]) as server:
            assert Roll(client, "a", server.peer).wait(10) == 1
            assert asyncio.run(Roll(client, "b", server.peer).wait_async(10)) == 2
        with make_node("server", log=log, services=[DiceService]) as server:
            assert server.get(SERVER, "b").data.face == 2
    events = [record.event["@"] for record in read_log(log) if record.machine == SERVER.name and record.key == "a"]
    assert events[:2] == ["RollRequest", "Rolled"]


def test_a_new_protocol_gets_heartbeats_filters_its_messages_and_closes_with_its_node():
    with make_node("server", services=[DiceService]) as server:
        with make_node("client", timeouts=Timeouts(heartbeat=0.05), services=[DiceService]) as client:
            roll = Roll(client, "a", server.peer, sides=MAX_SIDES + 1)
            eventually(lambda: dice_of(server).waiting == {client.peer: 1})
        assert server.get(SERVER, "a") is None
    assert roll.wait(0).code == "closed"
    assert dice_of(client).stages == ["start", "drain", "stop", "close"]


@pytest.mark.parametrize("seed", range(5))
def test_a_new_protocol_runs_in_the_simulator_under_faults(seed):
    patient = Timeouts(suspect=600, retire=600)
    with World(seed=seed, faults=FaultPlan(drop=0.3, duplicate=0.3, delay=0.3)) as world:
        server, client = (world.node(name, timeouts=patient, **WITH_DICE) for name in ("server", "client"))
        rolls = [Roll(client, str(number), server.peer) for number in range(6)]
        assert sorted(roll.wait(None) for roll in rolls) == [1, 2, 3, 4, 5, 6]
        assert "die_server" in world.story("3")


def test_a_new_protocol_hears_of_a_lost_peer():
    with World() as world:
        server, client = (world.node(name, **WITH_DICE) for name in ("server", "client"))
        world.inject(Crash(nodes=("server",)))
        assert Roll(client, "a", server.peer).wait(None).code == "peer_silent"


def test_the_simulator_reports_a_new_protocols_entity_that_never_ends():
    with pytest.raises(InvariantError, match="die_client a on client is asking"), World() as world:
        server, client = (world.node(name, **WITH_DICE) for name in ("server", "client"))
        Roll(client, "a", server.peer, sides=MAX_SIDES + 1)
