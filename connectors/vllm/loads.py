"""Decides when a request loads its KV from its producer. Each `request` argument is a vLLM `Request`."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..common.commands import Cancel, Command, Expect, Load, RoomSpec
from .tables import BlockTables

_REMEMBERED_ROOMS = 20_000
_COMPUTED_HERE = "vLLM computes this prompt itself"

_logger = logging.getLogger("kvratchet")


@dataclass
class _PendingLoad:
    """A request that is to load its KV, from its arrival until the load has ended or was cancelled."""

    tokens: int
    """The prompt's leading tokens that the producer sends."""
    is_producer_ready: bool
    local_tokens: int = 0
    """The prompt's leading tokens that the local prefix cache has."""
    is_loading: bool = False


class Loads:
    """The requests that are to load their KV. It adds its commands to `commands`."""

    def __init__(self, tables: BlockTables, commands: list[Command]) -> None:
        self._tables, self._commands = tables, commands
        self._pending: dict[str, _PendingLoad] = {}
        self._loaders: dict[tuple[str, int], str] = {}
        """For each recent room, the request that loads it. With n > 1, several requests name the same room."""
        self._siblings: dict[str, str] = {}
        """For each request whose room another request loads, the id of that other request."""

    def add(self, request: Any, spec: RoomSpec, *, is_producer_ready: bool) -> None:
        """Have the ranks open a receiver for a new request."""
        id = request.request_id
        loader = self._loaders.setdefault((str(spec.room.id), spec.room.attempt), id)
        if len(self._loaders) > _REMEMBERED_ROOMS:
            del self._loaders[next(iter(self._loaders))]
        if loader != id:
            self._siblings[id] = loader
            if loader not in self._pending:
                _logger.warning("request %r loads nothing, since %r has used its room", id, loader)
            return
        self._pending[id] = _PendingLoad(self._tables.tokens_to_move(request), is_producer_ready)
        self._commands.append(Expect(id, spec))
        if not self._pending[id].tokens:
            self._cancel(id, _COMPUTED_HERE)

    def tokens_to_load(self, request: Any, local_tokens: int) -> int | None:
        """Return how many tokens the request loads from its producer, or None while it must wait.

        A request takes no blocks until its producer has all of its own. Otherwise two engines could deadlock, each with
        its blocks held by requests that wait for the other.
        """
        if self._siblings.get(request.request_id) in self._pending:
            return None  # It waits for its sibling's blocks to enter the prefix cache.
        pending = self._pending.get(request.request_id)
        if pending is None or pending.is_loading:
            return 0
        pending.local_tokens = local_tokens
        return max(0, pending.tokens - local_tokens) if pending.is_producer_ready else None

    def allocated(self, request: Any, tokens_to_load: int) -> None:
        """Start or cancel a request's load, now that it has blocks."""
        pending = self._pending.get(id := request.request_id)
        if pending is None or pending.is_loading:
            return
        if not tokens_to_load:
            self._cancel(id, _COMPUTED_HERE)
            return
        pending.is_loading, tokens = True, pending.local_tokens + tokens_to_load
        self._commands.append(Load(id, self._tables.spans_to_load(id, tokens), partial=tokens < pending.tokens))
        if tokens < pending.tokens and not self._tables.keeps_every_token:
            # vLLM now waits for a report. The ranks abort before they make one, and that fails even a finished room.
            self._cancel(id, f"vLLM wants a window or a state after {tokens} tokens, not after {pending.tokens}")

    def record_reports(self, *, ready: Iterable[str], loaded: Iterable[str]) -> None:
        """Record which requests' producers are ready, and which loads have ended."""
        for id in self._pending.keys() & ready:
            self._pending[id].is_producer_ready = True
        for id in loaded:
            self._pending.pop(id, None)

    def finish(self, request: Any) -> None:
        """Handle the end of a request."""
        self._siblings.pop(request.request_id, None)
        if request.request_id in self._pending:
            self._cancel(request.request_id, f"vLLM ended the request as {request.status.name}")

    def cancel_all(self, reason: str) -> None:
        """Fail every room. A request that has no blocks yet computes its prompt itself."""
        for id in list(self._pending):
            self._cancel(id, reason)

    def _cancel(self, id: str, reason: str) -> None:
        del self._pending[id]
        self._commands.append(Cancel(id, reason))
