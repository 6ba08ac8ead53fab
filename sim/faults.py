"""What can go wrong in a simulation, as plain values. Scenario files spell them the same way."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import force_setattr

_Direction = Literal["both", "in", "out"]
_RANGES = {"by_s": (0, 1e6), "land_after_s": (0, 1e6), "share": (0, 1)}


class _Fault(Struct, frozen=True, kw_only=True, tag_field="kind", forbid_unknown_fields=True, repr_omit_defaults=True):
    nodes: Sequence[str]
    at_s: float = 0.0
    for_s: float = math.inf
    """By default, until the world heals."""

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
    """The process dies. After `for_s` it comes back as a new incarnation, with its log and nothing else."""

    lose_log_tail: bool = False
    """Records that were not yet stored are lost, as in a power cut."""


class Shutdown(_Fault, frozen=True, kw_only=True, tag="shutdown"):
    """The node is closed, as in a rolling restart, and its process exits. After `for_s` it comes back."""


class Pause(_Fault, frozen=True, kw_only=True, tag="pause"):
    """The process freezes, then goes on as if nothing had happened."""


class HoldGil(_Fault, frozen=True, kw_only=True, tag="hold_gil"):
    """A call holds the GIL. The node and its loops stand still, but peers can tell that the process runs."""


class Hang(_Fault, frozen=True, kw_only=True, tag="hang"):
    """The node's loops stand still, as in a stuck kernel, while the node goes on answering."""


class Partition(_Fault, frozen=True, kw_only=True, tag="partition"):
    """These nodes are cut off from all others. Messages are lost; writes stall until it heals."""

    direction: _Direction = "both"


class Skew(_Fault, frozen=True, kw_only=True, tag="skew"):
    """The clock of each incarnation that starts meanwhile is off by this much."""

    by_s: float


class SlowWrites(_Fault, frozen=True, kw_only=True, tag="slow_writes"):
    """Writes and tier copies that these nodes start take longer."""

    by_s: float


class FailWrites(_Fault, frozen=True, kw_only=True, tag="fail_writes"):
    """Writes and tier copies that these nodes start report an error."""

    land_after_s: float | None = None
    """If given, a write's bytes land all the same, this much later."""


class FailLog(_Fault, frozen=True, kw_only=True, tag="fail_log"):
    """The log refuses writes, so these nodes refuse new work with `LogError`."""


class Cancel(_Fault, frozen=True, kw_only=True, tag="cancel"):
    """At `at_s`, clients leave: this share of the nodes' unfinished requests and rooms is cancelled."""

    share: float = 1.0


class DamageDisk(_Fault, frozen=True, kw_only=True, tag="damage_disk"):
    """At `at_s`, a bit flips in this share of the blocks in the nodes' disk tiers."""

    share: float = 1.0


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


class FaultPlan(Struct, frozen=True, kw_only=True, repr_omit_defaults=True):
    drop: float = 0.0
    """The share of control messages that is lost."""
    duplicate: float = 0.0
    delay: float = 0.0
    """The share that is held back, and so reordered, by up to `max_delay_s`."""
    max_delay_s: float = 1.0
    faults: Sequence[Fault] = ()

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
    if not isinstance(fault, _Fault):
        raise TypeError(f"a fault is a Crash(...), a Pause(...) or the like, not {fault!r}")
