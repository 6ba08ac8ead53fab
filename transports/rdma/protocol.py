"""What two ends say to each other."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.msgpack import Decoder

_Bits24 = Annotated[int, Meta(ge=0, lt=2**24)]

Keys = list[tuple[int, int]]
"""For each region of a pool, in rising order: its address and its key."""


class End(Struct, frozen=True):
    """Of a queue pair."""

    number: _Bits24
    first_packet: _Bits24
    gid: str
    lid: Annotated[int, Meta(ge=0, lt=2**16)]
    mtu: int


class Grant(Struct, frozen=True, array_like=True):
    serial: int
    targets: bytes
    keys: list[Keys]


class Hello(Struct, frozen=True, tag=True):
    epoch: int
    end: End


class Welcome(Struct, frozen=True, tag=True):
    epoch: int
    end: End
    granted: int
    """The serial of the latest grant."""
    open: frozenset[int]
    """Those up to it that have not ended."""

    def admits(self, serial: int) -> bool:
        return serial > self.granted or serial in self.open


class Refusal(Struct, frozen=True, tag=True):
    epoch: int
    why: str


decode_grant = Decoder(Grant).decode
decode_message = Decoder(Hello | Welcome | Refusal).decode
