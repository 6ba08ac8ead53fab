"""What NIXL plugins tell each other over the control channel.

A writer asks for the receiver's metadata, connects with it, and sends a random probe through NIXL. It then asks until
the receiver has seen the probe. That proves that the connection leads to the receiver, and not to a later process that
got the same port. UCX does not check that, and would write to the other process's memory.
"""

from msgspec import Struct


class Grant(Struct, array_like=True):
    """The blocks that a writer may fill, and the GPU of each of their pools, or None for a pool on the host."""

    version: int
    """The number of pools that the receiver has ever registered. Older metadata may lack those of this grant."""
    targets: bytes
    gpus: list[int | None]


class Ask(Struct, array_like=True, tag="ask"):
    probe: bytes
    wants_metadata: bool


class Answer(Struct, array_like=True, tag="answer"):
    probe: bytes
    has_seen_probe: bool
    agent: str
    version: int
    metadata: bytes
