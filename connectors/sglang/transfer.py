"""What a request's sender and receiver share: the room, and the cause of its failure."""

# SGLang is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

import re
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any, Generic, NoReturn, TypeVar

import torch.distributed as dist
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.runtime_context import get_parallel

from ...runtime import Room, RoomExistsError, Status
from ..common.facts import explain
from .manager import Manager
from .model import label_of

R = TypeVar("R", bound=Room)

ABORTED_BY = {role: f"the {role} server aborted the request" for role in ("prefill", "decode")}
_ON_ANOTHER_RANK = "it failed on another rank"
_LONGEST_ID = 1024
_SUFFIXES = re.compile(r"(_[0-9a-f]{16})?(_[0-9]{1,6})?$")
"""What the gateway adds to a request's id for each attempt, and what SGLang adds for each prompt of a batch."""


class Transfer(Generic[R]):
    """One rank's side of one request's transfer."""

    def __init__(self, mgr: Manager, bootstrap_room: int) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self.room: R | None = None
        """None if it was not opened, which counts as failed."""
        self._refusal = "the room was not opened"

    def abort(self) -> None:
        """Fail the room, because the request was aborted on this server."""
        self._fail(ABORTED_BY[self.kv_mgr.role])

    def _status(self) -> Status:
        return Status.FAILED if self.room is None else self.room.poll()

    def _open(self, side: Callable[..., R], req: Any, **more: Any) -> None:
        """Open the room with `Node.sender` or `Node.receiver`. If the node refuses it, only this request fails."""
        manager, id = self.kv_mgr, self.bootstrap_room
        # To SGLang, room 0 means that the first token has not arrived. A larger room would end its scheduler.
        if not (isinstance(id, int) and 0 < id < 2**63):
            self._refusal = "bootstrap_room must be above 0 and below 2**63"
            return
        aliases = sorted({alias[:_LONGEST_ID] for alias in (req.rid, _SUFFIXES.sub("", req.rid)) if alias})
        try:
            label, deadlines = label_of(req, manager.model_runner), manager.settings.deadlines
            self.room = side(id, manager.pools.pools, request=label, aliases=aliases, deadlines=deadlines, **more)
        except RoomExistsError:
            self._refusal = "this bootstrap_room was used before; each request needs a new one"
        except Exception as error:  # Any exception would end the scheduler, and the server with it.
            self._refusal = f"the room was not opened: {error}"

    def _fail(self, reason: str) -> None:
        if self.room is not None:
            self.room.abort(reason)

    @contextmanager
    def _failing_on_error(self) -> Generator[None]:
        """Fail only this request if its room refuses its pages."""
        try:
            yield
        except ValueError as error:
            self._fail(str(error))

    def _agree_on_failure(self) -> tuple[str, bool]:
        """Fail the room on this rank too. Return the cause, and whether only other ranks had failed.

        SGLang asks all the tensor ranks for the cause together. It gives the client only the first one's answer.
        """
        own: str | None = None
        if self.room is None:
            own = self._refusal
        elif failure := self.room.failure:
            own = f"{failure.code}: {explain(failure.message)}"
        group = get_parallel().attn_tp_group
        causes: list[str | None] = [own] * group.world_size
        if group.world_size > 1:
            dist.all_gather_object(causes, own, group=group.cpu_group)
        cause = next(filter(None, causes), _ON_ANOTHER_RANK)
        self._fail(cause)
        return cause, own is None

    def _raise(self, cause: str, is_from_another_rank: bool) -> NoReturn:
        raise KVTransferError(self.bootstrap_room, cause, is_from_another_rank)
