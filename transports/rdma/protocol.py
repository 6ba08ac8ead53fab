"""The RDMA transport's grant, and the messages of its handshake."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.msgpack import Decoder

_Bits24 = Annotated[int, Meta(ge=0, lt=2**24)]

Keys = list[tuple[int, int]]
"""The address and memory key of each region of a pool, in ascending order of address."""


class QueuePairInfo(Struct, frozen=True):
    """What a peer needs in order to connect to a queue pair."""

    number: _Bits24
    first_packet: _Bits24
    gid: str
    lid: Annotated[int, Meta(ge=0, lt=2**16)]
    mtu: int


class Grant(Struct, frozen=True, array_like=True):
    """A grant as sent to the writer: its serial number, the result of `describe_targets`, and each pool's keys."""

    serial: int
    targets: bytes
    keys: list[Keys]


class Hello(Struct, frozen=True, tag=True):
    """A writer's request to connect to its queue pair `end`. Each new queue pair has a higher `epoch`."""

    epoch: int
    end: QueuePairInfo


class Welcome(Struct, frozen=True, tag=True):
    """The receiver's acceptance of the `Hello` of that epoch, with its own queue pair and the state of its grants."""

    epoch: int
    end: QueuePairInfo
    granted: int
    """The serial number of the latest grant."""
    open: frozenset[int]
    """The serial numbers, up to `granted`, of the grants that have not ended."""

    def admits(self, serial: int) -> bool:
        """Return whether the grant may be written to: it was open at this welcome, or was made later."""
        return serial > self.granted or serial in self.open


class Refusal(Struct, frozen=True, tag=True):
    """The receiver's answer to a `Hello` when it could not connect a queue pair."""

    epoch: int
    why: str


decode_grant = Decoder(Grant).decode
decode_message = Decoder(Hello | Welcome | Refusal).decode
