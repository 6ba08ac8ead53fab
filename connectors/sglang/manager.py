"""The backend on one of SGLang's ranks: its node, its pools and its worker."""

# SGLang is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

import math
import re
from collections import defaultdict
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch.distributed as dist
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.disaggregation.base.conn import BaseKVManager
from sglang.srt.disaggregation.kv_events import KVEventsConfig, ZmqEventPublisher, select_kv_publisher_dp_rank
from sglang.srt.runtime_context import get_disagg, get_memory, get_observability, get_parallel, get_serving, get_spec

from ...runtime import Endpoint, Node, Pool, Room
from ..common.addresses import tcp_address
from ..common.commands import Span
from ..common.facts import Facts, digest
from ..common.kv_events import EventSource
from ..common.pools import RankPools
from .addresses import at_bootstrap_port, http_host, own_host
from .first_token import FirstTokens
from .layers import TABLES, Model, read_layers
from .limits import settings
from .model import model_facts


class _AnyPrefillServer:
    """Stands in for SGLang's table of prefill servers. A room finds the ranks of its sender by itself."""

    def get(self, address: str) -> Any:
        return SimpleNamespace(dp_size=1)


class Manager(BaseKVManager):
    """What all the transfers of one rank share. All of a server's ranks must call `start` together."""

    deferred_bootstrap = None
    prefill_info_table = _AnyPrefillServer()
    enable_deferred_decode_kv_release = supports_deferred_decode_kv_release = True

    def __init__(self, args: Any, disaggregation_mode: Any, server_args: Any, is_mla_backend: bool = False) -> None:
        self.kv_args, self.role, self.settings = args, disaggregation_mode.value, settings()
        parallel = get_parallel()
        self.replica = select_kv_publisher_dp_rank(parallel.attn_dp_size, parallel.attn_dp_rank, parallel.dp_rank)
        """This rank's data-parallel rank."""
        self.aborted = defaultdict[int, set[Room]](set)
        """By SGLang's room id, the failed rooms whose pages the decode scheduler still holds."""

    def start(self, queue: Any) -> None:
        """Open the node and register the pools, given the scheduler's queue that has made this manager."""
        scheduler, parallel = queue.scheduler, get_parallel()
        self.scheduler, self.model_runner = scheduler, scheduler.tp_worker.model_runner
        self.first_tokens = FirstTokens(queue.metadata_buffers, self.kv_args.aux_data_ptrs)
        draft = queue.draft_token_to_kv_pool
        layers = read_layers(
            self.kv_args,
            Model(queue.token_to_kv_pool, scheduler.model_config),
            None if draft is None else Model(draft, _draft_config(scheduler.server_args)),
            mamba_pool=getattr(scheduler.req_to_token_pool, "mamba_pool", None),
            module=self.model_runner.model,
            stage=parallel.pp_rank,
            ranks=parallel.attn_tp_size,
        )
        identity = self._identity() if parallel.world_group.rank_in_group == 0 else None
        self._first_host, name, facts = _gather(identity)[0]
        facts |= {
            "page_size": str(self.kv_args.page_size),
            "draft": "yes" if any(_gather(draft is not None)) else "no",
            "first_token_bytes": ",".join(map(str, self.first_tokens.sizes)),
        }
        with ExitStack() as on_error:
            self.node = on_error.enter_context(self._open_node(name))
            self.pools = RankPools(self.node, layers, facts=facts, stage=parallel.pp_rank, gather=self._from_each_stage)
            self._kv_format = digest("\n".join(pool.name for pool in self.pools.pools).encode())
            self._worker = self._register_worker()
            on_error.pop_all()
        if self.role == "decode":
            # By default SGLang frees a failed request's pages after 30 s, although they may still be written.
            queue.transfer_queue.enable_deferred_kv_release = True
            queue.transfer_queue.deferred_kv_release_timeout = math.inf

    def description(self) -> dict[str, str]:
        """Return a label that is equal for servers that can exchange KV, and the host of the bootstrap port."""
        return {"kv_format": self._kv_format, "bootstrap_host": self._first_host}

    def blocks_of(self, pages: list[int], states: list[Any] | None) -> dict[Pool, list[int]]:
        """Return each pool's blocks, given KV pages and SGLang's indices for each of `kv_args.state_types`."""
        tables = {"kv": pages}
        for kind, indices in zip(self.kv_args.state_types, states or (), strict=False):
            tables[kind.value] = np.ravel(indices).tolist()
        lists = [tables.get(name, []) for name in TABLES]
        return self.pools.blocks_of([Span(blocks, 1, 0, 0, len(blocks)) for blocks in lists])

    def kv_pools(self) -> list[Pool]:
        """Return the pools that have a block for each page of a prompt."""
        return [pool for pool, table in self.pools.tables.items() if TABLES[table] == "kv"]

    # What SGLang calls

    def register_to_bootstrap(self) -> None:
        pass

    def is_abort_release_safe(self, bootstrap_room: int, required_acks: int) -> bool:
        return all(room.releasable for room in self.aborted.get(bootstrap_room, ()))

    def clear_deferred_abort_state(self, bootstrap_room: int) -> None:
        """Do nothing, since another request may have named the same room. A receiver's `clear` forgets its own."""

    # Starting

    def _identity(self) -> tuple[str, str, Facts]:
        """Return the server's host, its name and its model's facts, which only its first rank finds out."""
        host = own_host()
        name = self.settings.name or re.sub(r"[^\w.-]", "-", f"{self.role}-{host[:100]}-{get_serving().port}")
        return host, name, dict(model_facts(self.scheduler.model_config, self.settings.weights))

    def _open_node(self, name: str) -> Node:
        """Open this rank's node. A prefill server's data-parallel ranks share one name, and so one address."""
        parallel = get_parallel()
        size, rank = parallel.pp_size * parallel.attn_tp_size, _rank_in_replica()
        place = {"ip": own_host(), "stages": parallel.pp_size}
        if self.role == "prefill":
            groups = parallel.num_dp_ranks
            place |= {"rank": self.replica * size + rank, "world_size": groups * size, "groups": groups}
            if place["rank"] == 0:
                return at_bootstrap_port(self.settings).open_node(name, **place)
            leader = tcp_address(self._first_host, get_disagg().disaggregation_bootstrap_port)
            return self.settings.open_node(name, leader=leader, **place)
        name += f"-dp{self.replica}" * (self.replica > 0)
        place |= {"replica": self.replica, "rank": rank, "world_size": size}
        first = None if rank else self.settings.open_node(name, **place)
        addresses = _gather((self.replica, first and first.address))
        leader = next(address for replica, address in addresses if replica == self.replica and address)
        return first or self.settings.open_node(name, leader=leader, **place)

    def _from_each_stage(self, value: Any) -> list[Any]:
        own = self.replica, get_parallel().attn_tp_rank
        return [each for place, each in _gather((own, value)) if place == own]

    def _register_worker(self) -> Any:
        has_cache = not get_memory().disable_radix_cache
        return self.settings.register_worker(
            self.node,
            self.role,
            host=http_host(self._first_host),
            replica=self.replica,
            leads=_rank_in_replica() == 0,
            model=get_serving().served_model_name,
            kv_format=self._kv_format,
            cache_tokens=self.scheduler.max_total_num_tokens * has_cache,
            find_events=self._find_events,
        )

    def _find_events(self, _: Endpoint) -> EventSource | None:
        config = KVEventsConfig.from_cli(get_observability().kv_events_config or "{}")
        if config.publisher != "zmq":
            return None
        return EventSource(ZmqEventPublisher.offset_endpoint_port(config.endpoint, self.replica), config.topic)


def _rank_in_replica() -> int:
    parallel = get_parallel()
    return parallel.pp_rank * parallel.attn_tp_size + parallel.attn_tp_rank


def _gather(value: Any) -> list[Any]:
    """Return the value of each rank that shares a process group with this one, in the order of their ranks."""
    world = get_parallel().world_group
    values: list[Any] = [None] * world.world_size
    dist.all_gather_object(values, value, group=world.cpu_group)
    return values


def _draft_config(server_args: Any) -> Any:
    spec = get_spec()
    path, revision = spec.speculative_draft_model_path, spec.speculative_draft_model_revision
    return ModelConfig.from_server_args(server_args, model_path=path, model_revision=revision, is_draft_model=True)
