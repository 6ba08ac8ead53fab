"""A toy protocol that plugs into a node as a service. A client asks a server to roll a die.

It uses each part of the interface: two machines, an effect, an unlogged message, a filter, heartbeats and closing.
"""

from kvratchet.events import Event, Failure, Message
from kvratchet.fsm import FAILED, NEW, NO_DEADLINE, Data, Effect, Send, State, edge, ignore, replace
from kvratchet.fsm.machine import BuiltInMachine
from kvratchet.fsm.peer.machine import PeerGone, PeerSilent
from kvratchet.runtime.core import Messenger, Service, Waiting, awaitable, blocking
from kvratchet.runtime.handles import EntityHandle, host_of

MAX_SIDES = 100


class Wanted(Event):
    server: str
    sides: int


class RollRequest(Message):
    sides: int


class Rolled(Event):
    face: int


class RollResult(Message):
    face: int


class StillWaiting(Message):
    """A client's unlogged report, with each heartbeat, of how many rolls it waits for."""

    rolls: int


class RollDie(Effect):
    sides: int


class RollData(Data):
    peer: str = ""
    sides: int = 0
    face: int = 0


def _with_face(data, event):
    return replace(data, face=event.face)


def _send_request(roll):
    yield Send(roll.data.peer, "die_server", roll.key, RollRequest(roll.data.sides))


def _send_result(roll, _):
    yield Send(roll.data.peer, "die_client", roll.key, RollResult(roll.data.face))


CLIENT = BuiltInMachine(
    "die_client",
    data=RollData,
    states=[State("asking", rank=0, deadline=NO_DEADLINE, owes=_send_request), State("answered", final=True)],
    edges=[
        edge(NEW, Wanted, "asking", apply=lambda _, wanted: RollData(wanted.server, wanted.sides)),
        edge("asking", RollResult, "answered", apply=_with_face),
        edge("asking", PeerSilent, FAILED),
        edge("asking", PeerGone, FAILED),
    ],
    watched_peers=lambda roll: [roll.data.peer],
)
SERVER = BuiltInMachine(
    "die_server",
    data=RollData,
    states=[
        State("rolling", rank=0, deadline=10, owes=lambda roll: [RollDie(roll.data.sides)]),
        State("rolled", final=True),
    ],
    edges=[
        edge(NEW, RollRequest, "rolling", apply=lambda _, request: RollData(request.sender, request.sides)),
        edge("rolling", Rolled, "rolled", apply=_with_face, react=_send_result),
        ignore("rolled", RollRequest, "repeated", react=_send_result),
    ],
)


class DiceService(Service):
    machines = (CLIENT, SERVER)

    def __init__(self, host, options):
        super().__init__()
        self.host, self.messenger = host, host.service(Messenger)
        self.rolls = 0
        self.waiting = {}
        self.stages = []
        self.effect_handlers = {RollDie: self._roll}
        self.message_handlers = {StillWaiting: self._note_waiting}
        self.message_filters = {SERVER: lambda key, request, now, cause: request.sides <= MAX_SIDES}

    def start(self):
        self.stages.append("start")

    def heartbeat(self):
        open_rolls = self.host.engine.store(CLIENT).open.values()
        for server in dict.fromkeys(roll.data.peer for roll in open_rolls):
            self.messenger.send_unlogged(server, StillWaiting(len(open_rolls)))

    def drain(self, timeout):
        self.stages.append("drain")

    def stop(self):
        self.stages.append("stop")

    def close(self):
        self.stages.append("close")

    def _roll(self, die, pending):
        """Give the faces in turn, so that a die that was rolled twice would show."""
        self.rolls += 1
        self.host.submit(SERVER, pending.key, Rolled((self.rolls - 1) % die.sides + 1))

    def _note_waiting(self, report, envelope, now):
        self.waiting[report.sender] = report.rolls


def dice_of(node):
    return host_of(node).service(DiceService)


class Roll(EntityHandle):
    """A user's handle on one roll."""

    def __init__(self, node, key, server, sides=6):
        super().__init__(host_of(node), dice_of(node), CLIENT)
        with self.host.lock:
            self.begin(key, Wanted(server, sides))

    @blocking
    def wait(self, timeout) -> Waiting[int | Failure]:
        if not (yield self.host.until(self, self.has_ended, timeout)):
            raise TimeoutError
        return self.entity.failure or self.entity.data.face

    wait_async = awaitable(wait)
