"""The faults that a simulation can inject, as plain values. Scenario files use the same fields."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import force_setattr

_Direction = Literal["both", "in", "out"]
_RANGES = {"by_s": (0, 1e6), "land_after_s": (0, 1e6), "share": (0, 1)}
"""The limits of the fields that only some faults have."""


class _Fault(Struct, frozen=True, kw_only=True, tag_field="kind", forbid_unknown_fields=True, repr_omit_defaults=True):
    """The fields that every fault has, and the validation of all faults."""

    nodes: Sequence[str]
    """The names of the nodes or ranks that the fault affects. There must be at least one."""
    at_s: float = 0.0
    """The virtual time at which the fault begins, in seconds."""
    for_s: float = math.inf
    """How many seconds the fault lasts. By default, until the world heals. `Cancel` and `DamageDisk` ignore it."""

    def __post_init__(self) -> None:
        if isinstance(self.nodes, str) or not self.nodes:
            raise ValueError(f"nodes must be a list of names, not {self.nodes!r}")
        force_setattr(self, "nodes", tuple(self.nodes))
        if not (0 <= self.at_s < math.inf and self.for_s >= 0):
            raise ValueError("at_s and for_s must be seconds, not negative")
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name, None)
            low = -high if isinstance(self, Skew) else low
            if value is not None and not low <= value <= high:
                raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value}")
        if isinstance(self, Partition) and self.direction not in get_args(_Direction):
            raise ValueError(f"direction is both, in or out, not {self.direction!r}")


class Crash(_Fault, frozen=True, kw_only=True, tag="crash"):
    """A fault that kills the node's process, and ends its loops wherever they wait.

    After `for_s` the node restarts as a new incarnation, with its log and nothing else.
    """

    lose_log_tail: bool = False
    """Whether the crash is a power cut.

    In a power cut, up to 30 s of records that were not yet durable are lost, and peers do not see the node's
    connections close.
    """


class Shutdown(_Fault, frozen=True, kw_only=True, tag="shutdown"):
    """A fault that closes the node and exits its process, as in a rolling restart.

    The `RuntimeError` that a loop then gets ends that loop quietly. After `for_s` the node restarts.
    """


class Pause(_Fault, frozen=True, kw_only=True, tag="pause"):
    """A fault that freezes the node's process. After `for_s` it continues as if nothing had happened."""


class HoldGil(_Fault, frozen=True, kw_only=True, tag="hold_gil"):
    """A fault in which a call holds the GIL, so that the node and its loops stand still.

    Unlike in a `Pause`, peers can detect that the process is busy, and wait up to `Timeouts.busy` for it.
    """


class Hang(_Fault, frozen=True, kw_only=True, tag="hang"):
    """A fault that stops the node's loops and effect handlers, like a stuck GPU kernel.

    The node still answers peers.
    """


class Partition(_Fault, frozen=True, kw_only=True, tag="partition"):
    """A fault that cuts these nodes off from all others.

    Messages are lost, and writes stall until the partition heals. A standby is also cut off from its database.
    """

    direction: _Direction = "both"
    """Which traffic is cut: that into the nodes (`"in"`), that out of them (`"out"`), or `"both"`."""


class Skew(_Fault, frozen=True, kw_only=True, tag="skew"):
    """A fault that offsets the clock of each incarnation that starts while it lasts."""

    by_s: float
    """The offset in seconds, from -1,000,000 to 1,000,000."""


class SlowWrites(_Fault, frozen=True, kw_only=True, tag="slow_writes"):
    """A fault that delays the writes and tier copies that these nodes start."""

    by_s: float
    """How many seconds longer each takes, up to 1,000,000."""


class FailWrites(_Fault, frozen=True, kw_only=True, tag="fail_writes"):
    """A fault that makes the writes and tier copies that these nodes start report an error."""

    land_after_s: float | None = None
    """If given, a failed write's bytes still land, this many seconds later. Up to 1,000,000."""


class FailLog(_Fault, frozen=True, kw_only=True, tag="fail_log"):
    """A fault that makes these nodes' logs refuse writes, so that starting new work raises `LogError`.

    A standby is cut off from its database.
    """


class Cancel(_Fault, frozen=True, kw_only=True, tag="cancel"):
    """A fault in which clients leave: at `at_s`, unfinished requests are cancelled and unfinished rooms aborted."""

    share: float = 1.0
    """The share of the nodes' unfinished requests and rooms that is affected, from 0 to 1."""


class DamageDisk(_Fault, frozen=True, kw_only=True, tag="damage_disk"):
    """A fault that corrupts the nodes' disk tiers: at `at_s`, one bit flips in each affected block."""

    share: float = 1.0
    """The share of the blocks that is affected, from 0 to 1."""


Fault = (
    Crash
    | Shutdown
    | Pause
    | HoldGil
    | Hang
    | Partition
    | Skew
    | SlowWrites
    | FailWrites
    | FailLog
    | Cancel
    | DamageDisk
)
"""Any fault. Each takes `nodes`, `at_s` and `for_s`, and raises `ValueError` for a value that is out of range."""


class FaultPlan(Struct, frozen=True, kw_only=True, repr_omit_defaults=True):
    """Everything that goes wrong in a world: the faults of control messages, and the faults of nodes.

    A node's messages to itself are never lost, repeated or delayed.

    Raises:
        ValueError: A share or `max_delay_s` is out of range.
        TypeError: `faults` is not a list of faults.
    """

    drop: float = 0.0
    """The share of control messages that is lost, from 0 to 1."""
    duplicate: float = 0.0
    """The share of control messages that is delivered twice, from 0 to 1."""
    delay: float = 0.0
    """The share of control messages that is delayed, and so reordered, from 0 to 1."""
    max_delay_s: float = 1.0
    """The longest time by which a message is delayed, up to 1,000,000 s."""
    faults: Sequence[Fault] = ()
    """The faults of nodes. Each begins at its own `at_s`."""

    def __post_init__(self) -> None:
        if not all(0 <= share <= 1 for share in (self.drop, self.duplicate, self.delay)):
            raise ValueError("drop, duplicate and delay are shares from 0 to 1")
        if not 0 <= self.max_delay_s <= 1e6:
            raise ValueError("max_delay_s must be from 0 to 1e6 seconds")
        if isinstance(self.faults, _Fault):
            raise TypeError(f"faults is a list: write faults=[{self.faults!r}]")
        force_setattr(self, "faults", tuple(self.faults))
        for fault in self.faults:
            check_fault(fault)


def check_fault(fault: object) -> None:
    """Raise `TypeError` unless the argument is a fault."""
    if not isinstance(fault, _Fault):
        raise TypeError(f"a fault is a Crash(...), a Pause(...) or the like, not {fault!r}")
