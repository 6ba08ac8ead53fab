"""Decides when a request's KV is offered to its consumer. Each `request` argument is a vLLM `Request`.

vLLM tells of a request's end only when later steps are already queued. So the offer goes with the step that computes
the prompt's last token, and each rank sends as soon as that step's own kernels are done.
"""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ..common.commands import Cancel, Command, Offer, Refuse, Release, RoomArgs, RoomSpec, Span, Withdraw
from .tables import BlockTables, shorten_prompt


@dataclass
class _Send:
    """A request that is to send its KV, until vLLM ends it."""

    request: Any
    spec: RoomSpec
    is_named: bool
    """Whether the proxy named the room, so that a consumer may already wait in it."""
    is_cancelled: bool = False


class Sends:
    """The requests that are to send their KV.

    Args:
        commands: The list to add commands to.
        offers_early: Whether a step's KV may be sent before vLLM has accepted the step's result.
    """

    def __init__(self, tables: BlockTables, commands: list[Command], *, offers_early: bool) -> None:
        self._tables, self._commands, self._offers_early = tables, commands, offers_early
        self._unfinished: dict[str, _Send] = {}
        self._offered: dict[str, list[Span]] = {}
        """The unfinished requests that were offered, with their pinned blocks."""
        self._to_unpin: list[list[Span]] = []
        self._released: set[str] = set()
        """The requests that have ended, and whose blocks vLLM keeps until the ranks report them."""

    def add(self, request: Any, spec: RoomSpec, *, is_named: bool) -> None:
        send = _Send(request, spec, is_named)
        if not (tokens := self._tables.tokens_to_move(request)):
            self._refuse(send, "the consumer computes this prompt itself")
            return
        if tokens < request.num_prompt_tokens:
            shorten_prompt(request, tokens)
        self._unfinished[request.request_id] = send

    def has_offers_under_way(self) -> bool:
        """Return whether a step that is under way ends an offered request. Preempting that would fail its room."""
        return bool(self._offered)

    def schedule(self, step: Any) -> None:
        """Offer the requests that end with this step, which is vLLM's `SchedulerOutput`."""
        # Another connector's load within a step may fail, and vLLM then computes those tokens again.
        self._offers_early &= not step.has_sync_kv_loads
        # Only a forced reset of the prefix cache preempts an offered request.
        for id in self._offered.keys() & (step.preempted_req_ids or ()):
            self._to_unpin.append(self._offered.pop(id))
            self._commands.append(Withdraw(id, "vLLM preempted the request"))
            if (send := self._unfinished[id]).is_cancelled:
                del self._unfinished[id]
            elif not send.is_named:
                send.spec = replace(send.spec, room=new_room())
        # The step already has its blocks, so the ranks abort a withdrawn room before any step can reuse these.
        while self._to_unpin:
            self._tables.unpin(self._to_unpin.pop())
        if not self._offers_early:
            return
        for id, tokens in step.num_scheduled_tokens.items():
            if (send := self._unfinished.get(id)) and id not in self._offered and _ends_after(send.request, tokens):
                self._offer_early(id, send)

    def finish(self, request: Any) -> tuple[bool, RoomArgs | None]:
        """Handle the end of a request. Return whether vLLM must keep its blocks, and the room that has its KV."""
        if (send := self._unfinished.pop(id := request.request_id, None)) is None:
            return False, None
        reason, tokens = f"vLLM ended the request as {request.status.name}", request.num_prompt_tokens
        has_stopped = request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")
        is_computed = has_stopped and request.num_computed_tokens >= tokens
        if id in self._offered:
            self._to_unpin.append(self._offered.pop(id))
            if not is_computed:
                self._cancel(id, send, reason)
        elif is_computed and (spans := self._tables.spans_to_send(id, tokens)):
            self._commands.append(Offer(id, send.spec, spans))
        else:
            self._refuse(send, reason)
            return False, None
        self._commands.append(Release(id))
        self._released.add(id)
        return True, None if send.is_cancelled else send.spec.room

    def record_reports(self, sent: Iterable[str]) -> None:
        self._released.difference_update(sent)

    def cancel_all(self, reason: str) -> None:
        """Fail every room. The unfinished requests go on, and send nothing."""
        self._commands += [Cancel(id, reason) for id in self._released]
        for id, send in list(self._unfinished.items()):
            if id in self._offered:
                self._cancel(id, send, reason)
            else:
                self._refuse(self._unfinished.pop(id), reason)

    def _offer_early(self, id: str, send: _Send) -> None:
        if spans := self._tables.spans_to_send(id, send.request.num_prompt_tokens):
            self._tables.pin(spans)
            self._offered[id] = spans
            self._commands.append(Offer(id, send.spec, spans, is_computed=False))

    def _cancel(self, id: str, send: _Send, reason: str) -> None:
        send.is_cancelled = True
        self._commands.append(Cancel(id, reason))

    def _refuse(self, send: _Send, reason: str) -> None:
        if send.is_named:
            self._commands.append(Refuse(send.spec, reason))


def new_room() -> RoomArgs:
    return RoomArgs(uuid.uuid4().hex)


def _ends_after(request: Any, scheduled_tokens: int) -> bool:
    is_last_chunk = request.num_computed_tokens + scheduled_tokens >= request.num_prompt_tokens
    return is_last_chunk and request.max_tokens == 1 and not request.resumable
