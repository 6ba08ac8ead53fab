"""The scheduler's half: it decides what each request sends or loads, and holds no room itself."""

import logging
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from .labels import label_of
from .orders import CallOff, Expect, Load, Offer, Opening, Order, Params, Refuse, RoomArgs

_REMEMBERED_ROOMS = 20_000
_LONGEST_ALIAS = 1024
_WRAPPINGS = (r"-[0-9a-f]{8}$", r"^\d+_", r"-\d+$", r"^(?:chat)?cmpl-")
"""What vLLM puts around a client's request id, outermost first."""

_logger = logging.getLogger("kvratchet")


@dataclass
class _Wish:
    """A request's wish to load, until that is granted or given up."""

    has_met: bool
    local_tokens: int = 0
    is_loading: bool = False


class Planner:
    """Its `request`s are vLLM's."""

    def __init__(self, *, model: str, block_tokens: int, produces: bool, consumes: bool) -> None:
        self.source: str | None = None
        """This engine's rank 0."""
        self._model = model
        self._block_tokens = block_tokens
        self._produces, self._consumes = produces, consumes
        self._orders: list[Order] = []
        self._wishes: dict[str, _Wish] = {}
        self._offers: dict[str, RoomArgs | None] = {}
        self._loaders: dict[tuple[str, int], str] = {}
        """For each recent room, the request that loads it. With n > 1, several requests name the same."""
        self._siblings: dict[str, str] = {}

    def admit(self, request: Any) -> None:
        params, id = self._params_of(request), request.request_id
        if params.do_remote_decode:
            self._offers[id] = params.room
        elif params.do_remote_prefill and params.room:
            loader = self._loaders.setdefault((str(params.room.id), params.room.attempt), id)
            if len(self._loaders) > _REMEMBERED_ROOMS:
                del self._loaders[next(iter(self._loaders))]
            if loader == id:
                self._wishes[id] = _Wish(has_met=params.ready)
                self._orders.append(Expect(id, self._opening(request, params.room)))
            else:
                self._siblings[id] = loader
                if loader not in self._wishes:
                    _logger.warning("request %r loads nothing, since %r has used its room", id, loader)

    def tokens_to_load(self, request: Any, local_tokens: int) -> int | None:
        """None while it must wait. It takes no blocks before the producer has some, or two engines could deadlock."""
        if self._siblings.get(request.request_id) in self._wishes:
            return None  # for the loaded blocks to enter the prefix cache
        wish = self._wishes.get(request.request_id)
        if wish is None or wish.is_loading:
            return 0
        wish.local_tokens = local_tokens
        return max(0, request.num_prompt_tokens - local_tokens) if wish.has_met else None

    def allocated(self, request: Any, blocks: list[int], tokens_to_load: int) -> None:
        """`blocks` are all of the request's, cached ones too."""
        wish = self._wishes.get(request.request_id)
        if wish is None or wish.is_loading:
            return
        if tokens_to_load:
            wish.is_loading, start = True, wish.local_tokens // self._block_tokens
            end = self._blocks_for(wish.local_tokens + tokens_to_load)
            self._orders.append(Load(request.request_id, blocks[start:end], start))
        else:
            self._call_off(request.request_id, "vLLM computes this prompt itself")

    def heard(self, *, met: Iterable[str], loaded: Iterable[str]) -> None:
        for id in self._wishes.keys() & met:
            self._wishes[id].has_met = True
        for id in loaded:
            self._wishes.pop(id, None)

    def finish(self, request: Any, blocks: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """Whether its blocks must stay until the ranks report them sent, and the consumer's `kv_transfer_params`."""
        id, ending = request.request_id, f"vLLM ended the request as {request.status.name}"
        self._siblings.pop(id, None)
        if id in self._wishes:
            self._call_off(id, ending)
        if id not in self._offers:
            return False, None
        room = self._offers.pop(id)
        has_stopped = request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")
        if not has_stopped or request.num_computed_tokens < request.num_prompt_tokens:
            if room is not None:
                self._orders.append(Refuse(self._opening(request, room), ending))
            return False, None
        room = msgspec.structs.replace(room or RoomArgs(uuid.uuid4().hex), source=self.source)
        prompt_blocks = blocks[: self._blocks_for(request.num_prompt_tokens)]
        self._orders.append(Offer(id, self._opening(request, room), prompt_blocks))
        return True, msgspec.to_builtins(Params(do_remote_prefill=True, room=room, ready=True))

    def take_orders(self) -> list[Order]:
        orders, self._orders = self._orders, []
        return orders

    def _call_off(self, id: str, reason: str) -> None:
        del self._wishes[id]
        self._orders.append(CallOff(id, reason))

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_tokens)

    def _params_of(self, request: Any) -> Params:
        """They come from a client, and an exception here would stop the engine."""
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

    def _opening(self, request: Any, room: RoomArgs) -> Opening:
        ids = [request.request_id]
        for wrapping in _WRAPPINGS:
            ids.append(re.sub(wrapping, "", ids[-1]))
        ids += [] if room.request is None else [str(room.request)]
        aliases = tuple(id for id in ids if 0 < len(id) <= _LONGEST_ALIAS and id.isprintable())
        return Opening(room, label_of(request, self._model), aliases)
