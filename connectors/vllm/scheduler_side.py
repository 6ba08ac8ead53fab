"""The connector's half in vLLM's scheduler. It decides what each request sends or loads, and holds no room itself."""

import logging
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from .commands import Cancel, Command, Expect, Load, Offer, Params, Refuse, RoomArgs, RoomSpec
from .labels import label_of

_REMEMBERED_ROOMS = 20_000
_LONGEST_ALIAS = 1024
_WRAPPINGS = (r"-[0-9a-f]{8}$", r"^\d+_", r"-\d+$", r"^(?:chat)?cmpl-")
"""The prefixes and suffixes that vLLM adds to a client's request id, outermost first."""

_logger = logging.getLogger("kvratchet")


@dataclass
class _PendingLoad:
    """A request that is to load its KV, from its arrival until the load has ended or was cancelled."""

    is_producer_ready: bool
    local_tokens: int = 0
    """The prompt's leading tokens that the local prefix cache has."""
    is_loading: bool = False


class SchedulerSide:
    """Turns the scheduler's hooks into commands for the ranks. Each `request` argument is a vLLM `Request`."""

    def __init__(self, *, model: str, block_tokens: int, produces: bool, consumes: bool) -> None:
        self.source: str | None = None
        """The peer id of this engine's rank 0, which consumers connect to."""
        self._model = model
        self._block_tokens = block_tokens
        self._produces, self._consumes = produces, consumes
        self._commands: list[Command] = []
        self._pending_loads: dict[str, _PendingLoad] = {}
        self._offers: dict[str, RoomArgs | None] = {}
        """For each request that is to send its KV, the room that it named, if any."""
        self._loaders: dict[tuple[str, int], str] = {}
        """For each recent room, the request that loads it. With n > 1, several requests name the same room."""
        self._siblings: dict[str, str] = {}
        """For each request whose room another request loads, the id of that other request."""

    def add_request(self, request: Any) -> None:
        """Read a new request's `kv_transfer_params`, and have the ranks open a receiver if it is to load."""
        params, id = self._params_of(request), request.request_id
        if params.do_remote_decode:
            self._offers[id] = params.room
        elif params.do_remote_prefill and params.room:
            loader = self._loaders.setdefault((str(params.room.id), params.room.attempt), id)
            if len(self._loaders) > _REMEMBERED_ROOMS:
                del self._loaders[next(iter(self._loaders))]
            if loader == id:
                self._pending_loads[id] = _PendingLoad(is_producer_ready=params.ready)
                self._commands.append(Expect(id, self._room_spec(request, params.room)))
            else:
                self._siblings[id] = loader
                if loader not in self._pending_loads:
                    _logger.warning("request %r loads nothing, since %r has used its room", id, loader)

    def tokens_to_load(self, request: Any, local_tokens: int) -> int | None:
        """Return how many tokens the request loads from its producer, or None while it must wait.

        A request takes no blocks until its producer has the KV. Otherwise two engines could deadlock, each with its
        blocks held by requests that wait for the other.
        """
        if self._siblings.get(request.request_id) in self._pending_loads:
            return None  # It waits for its sibling's blocks to enter the prefix cache.
        pending = self._pending_loads.get(request.request_id)
        if pending is None or pending.is_loading:
            return 0
        pending.local_tokens = local_tokens
        return max(0, request.num_prompt_tokens - local_tokens) if pending.is_producer_ready else None

    def allocated(self, request: Any, blocks: list[int], tokens_to_load: int) -> None:
        """Start or cancel a request's load, now that it has blocks. `blocks` includes those that are cached."""
        pending = self._pending_loads.get(request.request_id)
        if pending is None or pending.is_loading:
            return
        if tokens_to_load:
            pending.is_loading, start = True, pending.local_tokens // self._block_tokens
            end = self._blocks_for(pending.local_tokens + tokens_to_load)
            self._commands.append(Load(request.request_id, blocks[start:end], start))
        else:
            self._cancel_load(request.request_id, "vLLM computes this prompt itself")

    def record_reports(self, *, ready: Iterable[str], loaded: Iterable[str]) -> None:
        """Record which requests' producers are ready, and which loads have ended."""
        for id in self._pending_loads.keys() & ready:
            self._pending_loads[id].is_producer_ready = True
        for id in loaded:
            self._pending_loads.pop(id, None)

    def finish(self, request: Any, blocks: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """Handle the end of a request, and offer its KV if it was to be sent.

        Returns:
            Whether vLLM must keep the blocks until the ranks report them as sent, and the `kv_transfer_params` for the
                consumer, if any.
        """
        id, reason = request.request_id, f"vLLM ended the request as {request.status.name}"
        self._siblings.pop(id, None)
        if id in self._pending_loads:
            self._cancel_load(id, reason)
        if id not in self._offers:
            return False, None
        room = self._offers.pop(id)
        has_stopped = request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")
        if not has_stopped or request.num_computed_tokens < request.num_prompt_tokens:
            if room is not None:
                self._commands.append(Refuse(self._room_spec(request, room), reason))
            return False, None
        room = msgspec.structs.replace(room or RoomArgs(uuid.uuid4().hex), source=self.source)
        prompt_blocks = blocks[: self._blocks_for(request.num_prompt_tokens)]
        self._commands.append(Offer(id, self._room_spec(request, room), prompt_blocks))
        return True, msgspec.to_builtins(Params(do_remote_prefill=True, room=room, ready=True))

    def take_commands(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def _cancel_load(self, id: str, reason: str) -> None:
        del self._pending_loads[id]
        self._commands.append(Cancel(id, reason))

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_tokens)

    def _params_of(self, request: Any) -> Params:
        """Return the request's `kv_transfer_params`, or empty ones if they are invalid.

        They come from a client, and an exception here would stop the engine.
        """
        try:
            params = msgspec.convert(request.kv_transfer_params or {}, Params)
            if (params.do_remote_decode and not self._produces) or (params.do_remote_prefill and not self._consumes):
                raise ValueError("this engine has the other kv_role")
            if params.do_remote_decode and params.do_remote_prefill:
                raise ValueError("a request can send or load, but not both")
        except (msgspec.ValidationError, ValueError) as error:
            _logger.warning("request %r is served without its kv_transfer_params: %s", request.request_id, error)
            return Params()
        return params

    def _room_spec(self, request: Any, room: RoomArgs) -> RoomSpec:
        """Return the spec of a request's room, with each form of the request's id as an alias."""
        ids = [request.request_id]
        for wrapping in _WRAPPINGS:
            ids.append(re.sub(wrapping, "", ids[-1]))
        ids += [] if room.request is None else [str(room.request)]
        aliases = tuple(id for id in ids if 0 < len(id) <= _LONGEST_ALIAS and id.isprintable())
        return RoomSpec(room, label_of(request, self._model), aliases)
