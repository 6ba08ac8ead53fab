"""A small machine that uses every feature of the framework."""

from kvratchet.events import Event, Message
from kvratchet.fsm import NEW, NO_DEADLINE, STAY, Data, Expired, Machine, State, Submit, Work, edge, replace


class Installed(Event):
    watts: int = 40


class SwitchedOn(Message):
    pass


class Warm(Event):
    pass


class Dimmed(Event):
    by: int
    also: tuple[str, ...] = ()


class Removed(Event):
    pass


class Heat(Work):
    watts: int


class Lamp(Data):
    watts: int = 0


def dim(lamp, event):
    return replace(lamp, watts=lamp.watts // event.by)


def dim_others(lamp, event):
    for key in event.also:
        yield Submit("lamp", key, Dimmed(event.by))


def lamp_machine(**options):
    return Machine(
        "lamp",
        data=Lamp,
        states=[
            State("off", rank=0, deadline=NO_DEADLINE),
            State("warming", rank=1, deadline=20, owes=lambda lamp: [Heat(lamp.data.watts)], waits_for="heat"),
            State("lit", rank=2, deadline=lambda lamp: lamp.data.watts),
            State("resting", rank=2, deadline=NO_DEADLINE),
            State("removed", final=True),
        ],
        edges=[
            edge(NEW, Installed, "off", when=lambda _, e: e.watts > 0, apply=lambda _, e: Lamp(e.watts)),
            edge("off", SwitchedOn, "warming"),
            edge("warming", Warm, "lit"),
            edge("lit", Dimmed, STAY, apply=dim, react=dim_others),
            edge("lit", Expired, "resting"),
            edge("resting", SwitchedOn, "lit"),
            edge(("off", "lit", "resting"), Removed, "removed"),
        ],
        **options,
    )


LAMP = lamp_machine()
