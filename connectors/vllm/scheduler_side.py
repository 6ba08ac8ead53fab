"""The connector's half in vLLM's scheduler. It turns requests into commands for the ranks, and holds no room itself."""

import logging
import re
from typing import Any

import msgspec

from ..common.commands import Command, RoomArgs, RoomSpec
from .labels import label_of
from .loads import Loads
from .sends import Sends, new_room
from .tables import BlockTables

_LONGEST_ALIAS = 1024
_WRAPPINGS = (r"-[0-9a-f]{8}$", r"^\d+_", r"-\d+$", r"^(?:chat)?cmpl-")
"""The prefixes and suffixes that vLLM adds to a client's request id, outermost first."""

_logger = logging.getLogger("kvratchet")


class Params(msgspec.Struct, frozen=True, omit_defaults=True):
    """A request's `kv_transfer_params`. Unknown keys are ignored, since vLLM's own proxies add some."""

    do_remote_decode: bool = False
    """Whether this engine computes the prompt and sends its KV."""
    do_remote_prefill: bool = False
    """Whether this engine loads the prompt's KV from another engine."""
    room: RoomArgs | None = None
    """The room to use. A producer that is given none makes one up, and names it in its answer."""
    ready: bool = False
    """Whether the producer has already finished the request, so that the consumer may take blocks at once."""

    def __post_init__(self) -> None:
        if self.do_remote_prefill and not (self.room and self.room.source):
            raise ValueError("do_remote_prefill needs a room that has a source")


class SchedulerSide:
    """Reads each new request, and passes it to `sends` or `loads`. `config` is vLLM's `VllmConfig`."""

    def __init__(self, config: Any, tables: BlockTables) -> None:
        self.source: str | None = None
        """The peer id of this engine's rank 0, which consumers connect to."""
        self.kv_format: str | None = None
        self.commands: list[Command] = []
        """The commands for the next step."""
        # With fault tolerance, vLLM discards the result of a step in which a rank was lost.
        self.sends = Sends(tables, self.commands, offers_early=not config.parallel_config.enable_fault_tolerance)
        self.loads = Loads(tables, self.commands)
        self._config, self._tables = config, tables
        self._resets = 0

    def add_request(self, request: Any) -> None:
        params = self._params_of(request)
        if params.do_remote_decode:
            self.sends.add(request, self._room_spec(request, params.room or new_room()), is_named=bool(params.room))
        elif params.do_remote_prefill and params.room:
            self.loads.add(request, self._room_spec(request, params.room), is_producer_ready=params.ready)

    def take_commands(self, step: Any) -> list[Command]:
        """Return the commands for a step, which is vLLM's `SchedulerOutput`."""
        self.sends.schedule(step)
        commands = self.commands.copy()
        self.commands.clear()
        return commands

    def finish(self, request: Any) -> tuple[bool, dict[str, Any] | None]:
        """Handle the end of a request.

        Returns:
            Whether vLLM must keep the blocks until the ranks report them as sent, and the `kv_transfer_params` for the
                consumer, if any.
        """
        self.loads.finish(request)
        keeps_blocks, room = self.sends.finish(request)
        if room is None:
            return keeps_blocks, self._description() if request.kv_transfer_params == {"describe": True} else None
        room = msgspec.structs.replace(room, source=self.source)
        return keeps_blocks, msgspec.to_builtins(Params(do_remote_prefill=True, room=room, ready=True))

    def reset(self) -> bool:
        """Fail every room, since the weights may change. Return whether the reset is complete, which changes labels."""
        for side in (self.sends, self.loads):
            side.cancel_all("vLLM reset its caches")
        if self._tables.has_blocks_in_use():  # vLLM has then kept its prefix cache, and its caller must try again.
            return False
        self._resets += 1
        return True

    def _description(self) -> dict[str, Any]:
        """Return what a gateway needs in order to register this engine."""
        parallel = self._config.parallel_config
        is_alone = parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb
        return {"kv_format": self.kv_format, "replicas": 1 if is_alone else parallel.data_parallel_size}

    def _params_of(self, request: Any) -> Params:
        """Return the request's `kv_transfer_params`, or empty ones if they are invalid.

        They come from a client, and an exception here would stop the engine.
        """
        roles = self._config.kv_transfer_config
        try:
            params = msgspec.convert(request.kv_transfer_params or {}, Params)
            sends, loads = params.do_remote_decode, params.do_remote_prefill
            if (sends and not roles.is_kv_producer) or (loads and not roles.is_kv_consumer):
                raise ValueError("this engine has the other kv_role")
            if sends and loads:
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
        return RoomSpec(room, label_of(request, self._config, self._resets), aliases)
