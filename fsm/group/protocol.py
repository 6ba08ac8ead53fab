"""The messages between a worker group's leader and its ranks."""

from ...events.event import Failure, Message

GROUP_MACHINE, COMMAND_MACHINE, RANK_MACHINE = "worker_group", "group_command", "group_rank"

CREATE = ""
"""The name of a group's first command, which runs the user's `create` and so defines the other commands."""
CLOSED_FAILURE = Failure("closed", "close() has dismissed its ranks")


def member_name(rank: int, world_size: int) -> str:
    """Return a rank's member name at the group's barrier. It has the size, so a rank of a different size is refused."""
    return f"rank {rank} of {world_size}"


class RankFailure(Failure):
    """Why one rank of a group gave no result. `WorkerError.failures` has one for each failed rank.

    The `code` is one of these:

    - `raised`: The command raised an exception, which `type`, `message` and `traceback` describe.
    - `unknown_command`: The rank has no command of that name.
    - `deadline`: The rank did not answer within the `timeout` of the call, or of the group's start.
    - `busy`: The rank was still in an earlier command at this command's deadline, so no rank ran this command.
    - `lost`: The rank has exited, also by `sys.exit` in a command, or cannot be reached. The group has ended.
    - `absent`: The rank did not join, so there is no group.

    After a call has failed with any of the first four, the next command runs once every rank has answered.
    """

    type: str = ""
    """The name of the exception's class if the code is `raised`, and otherwise empty."""
    traceback: str = ""
    """The end of the formatted traceback if the code is `raised`, and otherwise empty."""

    def __str__(self) -> str:
        return f"{self.type or self.code}: {self.message}"


RankFailures = tuple[tuple[int, RankFailure], ...]
"""Pairs of a rank and the cause of its failure, in the order in which they became known."""


class Run(Message, omit_defaults=True):
    """From the leader to a rank: run this command."""

    command: str
    """The key of the command's entity on the leader, to which the answer goes."""
    serial: int
    """The command's position in the group's order, counting from 1."""
    name: str
    """The name of the command to run."""
    arguments: bytes
    """The encoded arguments. Empty in a repeat to a rank that has answered `Running`."""


class RankMessage(Message, omit_defaults=True):
    """A message that names the rank that it is from or for."""

    rank: int
    """The rank that answers, or the one that is addressed, which may not know its own group yet."""


class Running(RankMessage):
    """From a rank to the leader, in answer to a repeated `Run`: the command has begun and not yet returned."""


class Ran(RankMessage):
    """From a rank to the leader: the command has returned or failed."""

    result: bytes = b""
    """The encoded return value."""
    failure: RankFailure | None = None
    """Why there is no result, or None if the command returned."""


class Disband(RankMessage):
    """From the leader to a rank: the group has ended. Re-sent until the rank answers `Left`."""

    failure: Failure | None = None
    """Why the group failed, or None if it was closed."""


class Left(RankMessage):
    """From a rank to the leader: the rank has stopped serving commands."""

    why: str
    """The reason, for people."""
