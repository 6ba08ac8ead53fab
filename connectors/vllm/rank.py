"""The connector's half on one of vLLM's ranks: its node, its pools, its transfers and its worker."""

# vLLM is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

import os
from contextlib import ExitStack, closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from typing import Any, Literal

from vllm.distributed import parallel_state
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from ...runtime import Endpoint, Node, Worker
from ..common.facts import Facts, digest
from ..common.kv_events import EventSource, read_event_sources
from ..common.pools import RankPools
from ..common.settings import Settings
from ..common.transfers import Transfers
from .formats import Platform
from .layers import read_layers
from .model import model_facts

_ASK_S = 30


class Rank:
    """Opens this rank's node, registers its KV tensors, and registers with the coordinator if there is one.

    All of an engine's ranks must make one together.

    Args:
        config: vLLM's `VllmConfig`.
        cache_config: Its `KVCacheConfig`.
        caches: Each layer's tensor.
    """

    def __init__(self, config: Any, cache_config: Any, caches: dict[str, Any], settings: Settings) -> None:
        self._config, self._settings = config, settings
        self._role: Literal["prefill", "decode"] = "prefill" if config.kv_transfer_config.is_kv_producer else "decode"
        self._tensor_group, self._stages = parallel_state.get_tp_group(), parallel_state.get_pp_group()
        layers = read_layers(config, cache_config, caches, _platform(), self._tensor_group.world_size)
        self.node, facts = self._open_node()
        facts = {**facts, "cache_groups": str(len(cache_config.kv_cache_groups))}
        with ExitStack() as on_error:
            on_error.enter_context(self.node)
            stage, blocks = self._stages.rank_in_group, cache_config.num_blocks
            pools = RankPools(self.node, layers, blocks=blocks, facts=facts, stage=stage, gather=self._from_each_stage)
            zeroes_blocks = cache_config.needs_kv_cache_zeroing
            self.transfers = Transfers(self.node, pools, settings.deadlines, zeroes_blocks=zeroes_blocks)
            self.kv_format = digest("\n".join(pool.name for pool in pools.pools).encode())
            """A label that is equal for engines whose pools have the same names, as a room requires."""
            self.worker = self._register_worker(blocks * config.cache_config.block_size)
            on_error.pop_all()

    def _open_node(self) -> tuple[Node, Facts]:
        """Open this rank's node, and return it with the model's facts. Only rank 0 reads the checkpoint."""
        config, tensor_group, stages = self._config, self._tensor_group, self._stages
        place = {
            "ip": os.environ.get("VLLM_HOST_IP", ""),
            "replica": config.parallel_config.data_parallel_index,
            "rank": stages.rank_in_group * tensor_group.world_size + tensor_group.rank_in_group,
            "world_size": stages.world_size * tensor_group.world_size,
            "stages": stages.world_size,
        }
        if place["rank"]:
            name, leader, facts = self._from_rank_0(None)
            return self._settings.open_node(name, leader=leader, **place), facts
        name = self._settings.name or f"{self._role}-{config.kv_transfer_config.engine_id[:8]}"
        name += f"-dp{place['replica']}" * (place["replica"] > 0)
        facts = dict(model_facts(config.model_config, config.load_config, self._settings.weights))
        if config.num_prefill_lookahead_tokens > 1:  # It decides how many of a prompt's tokens move.
            facts["draft_lookahead"] = str(config.num_prefill_lookahead_tokens)
        node = self._settings.open_node(name, **place)
        self._from_rank_0((name, node.address, facts))
        return node, facts

    def _from_rank_0(self, value: Any) -> Any:
        return self._stages.broadcast_object(self._tensor_group.broadcast_object(value))

    def _from_each_stage(self, value: Any) -> list[Any]:
        return [self._stages.broadcast_object(value, src=stage) for stage in range(self._stages.world_size)]

    def _register_worker(self, cache_tokens: int) -> Worker | None:
        """Register under the address at which a router reaches this data-parallel engine."""
        parallel = self._config.parallel_config
        index, host = parallel.data_parallel_index, None
        if parallel.data_parallel_external_lb:
            replica = 0
        elif parallel.data_parallel_hybrid_lb:
            replica = parallel.data_parallel_rank_local
        else:  # One HTTP server is in front of them all, on the host of the first.
            replica, first_host = index, parallel.data_parallel_master_ip
            host = first_host if index and first_host != "127.0.0.1" else None
        config, events = self._config, self._config.kv_events_config
        return self._settings.register_worker(
            self.node,
            self._role,
            host=host,
            index=index,
            replica=replica,
            leads=self.node.rank == 0,
            model=config.model_config.served_model_name,
            kv_format=self.kv_format,
            cache_tokens=cache_tokens if config.cache_config.enable_prefix_caching else 0,
            can_prefill=self._role == "decode",
            find_events=partial(_ask_for_events, index) if events and events.enable_kv_cache_events else None,
        )


def _ask_for_events(index: int, engine: Endpoint) -> EventSource | None:
    """Return where the engine with that data-parallel index publishes KV events. Only its HTTP server knows."""
    with suppress(HTTPException), closing(HTTPConnection(engine.host or "", engine.port, _ASK_S)) as connection:
        connection.request("GET", "/kv_event_sources")
        return read_event_sources(connection.getresponse().read()).get(index)
    return None


def _platform() -> Platform:
    capability = current_platform.get_device_capability()
    return Platform(current_platform.is_fp8_fnuz(), capability and capability.major, is_conv_state_dim_first())
