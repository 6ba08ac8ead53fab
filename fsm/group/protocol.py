"""What a group's leader and its ranks say to each other."""

from ...events.event import Failure, Message

GROUP_MACHINE, COMMAND_MACHINE, RANK_MACHINE = "worker_group", "group_command", "group_rank"

CREATE = ""
"""The name of the first command, which makes the others."""
CLOSED_FAILURE = Failure("closed", "close() has dismissed its ranks")


def member_name(rank: int, world_size: int) -> str:
    """At the group's barrier, where a rank of a job of another size then has no seat."""
    return f"rank {rank} of {world_size}"


class RankFailure(Failure):
    """Why one rank gave no result. For an exception, `type` and `traceback` are set."""

    type: str = ""
    traceback: str = ""

    def __str__(self) -> str:
        return f"{self.type or self.code}: {self.message}"


Blame = tuple[tuple[int, RankFailure], ...]
"""Ranks, and their causes."""


class Run(Message):
    command: str
    serial: int
    name: str
    arguments: bytes
    """Left out for a rank that is known to have them."""


class Running(Message):
    rank: int


class Ran(Message):
    rank: int
    result: bytes = b""
    failure: RankFailure | None = None


class Disband(Message):
    rank: int
    failure: Failure | None = None


class Left(Message):
    rank: int
    why: str
