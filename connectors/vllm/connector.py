"""vLLM's hooks. It makes one connector in its scheduler, and one in each rank's process."""

# vLLM is no dependency, so its types are unknown here.
# pyright: basic, reportMissingImports=false

import logging
from dataclasses import dataclass
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.parallel_state import get_tp_group
from vllm.platforms import current_platform
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from ...runtime import Node, Worker
from . import layers
from .facts import Facts
from .formats import read_formats
from .limits import check_engine
from .model import model_facts
from .mover import Mover
from .orders import Order
from .planner import Planner
from .settings import read_settings

TESTED_VERSIONS = ("0.32.0", "0.35.0")

_logger = logging.getLogger("kvratchet")


@dataclass
class Orders(base.KVConnectorMetadata):
    orders: list[Order]


@dataclass
class Met(base.KVConnectorWorkerMetadata):
    requests: set[str]

    def aggregate(self, other: "Met") -> "Met":
        return Met(self.requests | other.requests)


@dataclass
class Source(base.KVConnectorHandshakeMetadata):
    peer: str


class KvratchetConnector(base.KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._settings = read_settings(transfer.kv_connector_extra_config)
        self._node: Node | None = None
        self._worker: Worker | None = None
        check_engine(vllm_config, self._settings)
        if role is base.KVConnectorRole.SCHEDULER:
            self._planner = Planner(
                model=vllm_config.model_config.served_model_name,
                block_tokens=vllm_config.cache_config.block_size,
                produces=transfer.is_kv_producer,
                consumes=transfer.is_kv_consumer,
            )
            if vllm.__version__.partition("+")[0] not in TESTED_VERSIONS:
                tested = " and ".join(TESTED_VERSIONS)
                _logger.warning("kvratchet's connector was tested with vLLM %s, not %s", tested, vllm.__version__)

    # What it needs of the engine

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """With heads before tokens, a block is contiguous and so is each rank's share of it."""
        return None if vllm_config.model_config is None or vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        copies = read_settings(kv_transfer_config.kv_connector_extra_config).transport == "tcp"
        return base.KVCacheAccess.IN_PROCESS if copies else base.KVCacheAccess.REGISTERS

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        kinds = [type(manager) for manager in kv_cache_manager.coordinator.single_type_managers]
        if kinds != [FullAttentionManager]:
            names = ", ".join(kind.__name__ for kind in kinds)
            raise ValueError(f"kvratchet's connector needs a model that keeps every token's KV; this one has {names}")

    # In the scheduler

    def set_xfer_handshake_metadata(self, metadata: dict[int, Source]) -> None:
        self._planner.source = metadata[0].peer

    def on_new_request(self, request: Any) -> None:
        self._planner.admit(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._planner.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._planner.allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return Orders(self._planner.take_orders())

    def update_connector_output(self, connector_output: Any) -> None:
        met = connector_output.kv_connector_worker_meta
        self._planner.heard(met=met.requests if met else (), loaded=connector_output.finished_recving or ())

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self._planner.finish(request, block_ids)

    # On each rank

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config, cache_config = self._vllm_config, self._kv_cache_config
        role = "prefill" if self._kv_transfer_config.is_kv_producer else "decode"
        formats = read_formats(config, cache_config, kv_caches, is_fnuz=current_platform.is_fp8_fnuz())
        node, facts = self._open_node(role)
        self._node = node
        facts = {**facts, "block_size": str(config.cache_config.block_size)}
        pools = layers.register(node, kv_caches, formats, blocks=cache_config.num_blocks, facts=facts)
        self._mover = Mover(node, pools, self._settings.deadlines)
        self._worker = self._settings.enlist(node, role)

    def _open_node(self, role: str) -> tuple[Node, Facts]:
        """Open this rank's node, and return it with the model's facts. Only rank 0 reads the checkpoint."""
        config, group = self._vllm_config, get_tp_group()
        parallel = config.parallel_config
        name = self._settings.name or f"{role}-{self._kv_transfer_config.engine_id[:8]}"
        replica, rank, ranks = parallel.data_parallel_index, group.rank_in_group, group.world_size
        name += f"-dp{replica}" * (replica > 0)
        place = {"replica": replica, "rank": rank, "world_size": ranks, "offset": replica * ranks + rank}
        if rank:
            name, leader, facts = group.broadcast_object(None)
            return self._settings.open_node(name, leader=leader, **place), facts
        facts = model_facts(config.model_config, config.load_config, self._settings.weights)
        node = self._settings.open_node(name, **place)
        group.broadcast_object((name, node.address, facts))
        return node, facts

    def get_handshake_metadata(self) -> Source | None:
        return self._node and Source(self._node.peer)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for order in self._get_connector_metadata().orders:
            self._mover.carry_out(order)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        if self._worker is not None:
            self._worker.progress()
        report = self._mover.take_report()
        return base.KVConnectorTransferResults(report.sent, report.loaded, report.failed)

    def build_connector_worker_meta(self) -> Met | None:
        return Met(met) if (met := self._mover.take_met()) else None

    def shutdown(self) -> None:
        if self._node is not None:
            self._node.close()

    # Whole prompts move between steps, so no step waits for a layer.

    def wait_for_layer_load(self, layer_name: str) -> None: ...

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None: ...

    def wait_for_save(self) -> None: ...
