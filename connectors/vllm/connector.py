"""Implements vLLM's connector hooks by passing them to the scheduler side or the worker side."""

# vLLM is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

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
from .commands import Command
from .facts import Facts
from .formats import read_formats
from .limits import check_engine
from .model import model_facts
from .scheduler_side import SchedulerSide
from .settings import read_settings
from .worker_side import WorkerSide

TESTED_VERSIONS = ("0.32.0", "0.35.0")

_logger = logging.getLogger("kvratchet")


@dataclass
class Commands(base.KVConnectorMetadata):
    """From the scheduler to every rank: the commands of one step."""

    commands: list[Command]


@dataclass
class ReadyRequests(base.KVConnectorWorkerMetadata):
    """From the ranks to the scheduler: the requests that no longer need to wait for their producers."""

    requests: set[str]

    def aggregate(self, other: "ReadyRequests") -> "ReadyRequests":
        return ReadyRequests(self.requests | other.requests)


@dataclass
class Source(base.KVConnectorHandshakeMetadata):
    """From each rank to the scheduler, at start-up: the peer id of the rank's node."""

    peer: str


class KvratchetConnector(base.KVConnectorBase_V1):
    """A vLLM KV connector that moves each prompt's KV from a prefill engine to a decode engine.

    vLLM makes the instances and calls their methods. To use it, set `kv_connector` to `"KvratchetConnector"` and
    `kv_connector_module_path` to `"kvratchet.connectors.vllm"` in `--kv-transfer-config`. Its settings go in
    `kv_connector_extra_config`. A version of vLLM that it was not tested with gets a warning.

    Raises:
        ValueError: A setting is unknown or invalid, or the engine is not supported. Pipeline parallelism, context
            parallelism, sleep mode, KV layouts that put tokens before heads, and models that drop old tokens' KV are
            all refused at start-up.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._settings = read_settings(transfer.kv_connector_extra_config)
        self._node: Node | None = None
        self._worker: Worker | None = None
        check_engine(vllm_config, self._settings)
        if role is base.KVConnectorRole.SCHEDULER:
            self._scheduler_side = SchedulerSide(
                model=vllm_config.model_config.served_model_name,
                block_tokens=vllm_config.cache_config.block_size,
                produces=transfer.is_kv_producer,
                consumes=transfer.is_kv_consumer,
            )
            if vllm.__version__.partition("+")[0] not in TESTED_VERSIONS:
                tested = " and ".join(TESTED_VERSIONS)
                _logger.warning("kvratchet's connector was tested with vLLM %s, not %s", tested, vllm.__version__)

    # Requirements on the engine

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Ask for heads before tokens, which makes a block and each rank's share of it contiguous."""
        return None if vllm_config.model_config is None or vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Return how the KV memory is used: TCP copies it in this process, and other transports register it."""
        copies = read_settings(kv_transfer_config.kv_connector_extra_config).transport == "tcp"
        return base.KVCacheAccess.IN_PROCESS if copies else base.KVCacheAccess.REGISTERS

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        """Refuse a model that does not keep every token's KV."""
        super().bind_kv_cache_manager(kv_cache_manager)
        kinds = [type(manager) for manager in kv_cache_manager.coordinator.single_type_managers]
        if kinds != [FullAttentionManager]:
            names = ", ".join(kind.__name__ for kind in kinds)
            raise ValueError(f"kvratchet's connector needs a model that keeps every token's KV; this one has {names}")

    # In the scheduler

    def set_xfer_handshake_metadata(self, metadata: dict[int, Source]) -> None:
        self._scheduler_side.source = metadata[0].peer

    def on_new_request(self, request: Any) -> None:
        self._scheduler_side.add_request(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler_side.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler_side.allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Commands:
        return Commands(self._scheduler_side.take_commands())

    def update_connector_output(self, connector_output: Any) -> None:
        ready = connector_output.kv_connector_worker_meta
        self._scheduler_side.record_reports(
            ready=ready.requests if ready else (), loaded=connector_output.finished_recving or ()
        )

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler_side.finish(request, block_ids)

    # On each rank

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        """Open this rank's node, register its KV tensors, and register with the coordinator if there is one."""
        config, cache_config = self._vllm_config, self._kv_cache_config
        role = "prefill" if self._kv_transfer_config.is_kv_producer else "decode"
        formats = read_formats(config, cache_config, kv_caches, is_fnuz=current_platform.is_fp8_fnuz())
        node, facts = self._open_node(role)
        self._node = node
        facts = {**facts, "block_size": str(config.cache_config.block_size)}
        pools = layers.register(node, kv_caches, formats, blocks=cache_config.num_blocks, facts=facts)
        self._worker_side = WorkerSide(node, pools, self._settings.deadlines)
        self._worker = self._settings.register_worker(node, role)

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
        """Execute the scheduler's commands for this step, which include its sends."""
        for command in self._get_connector_metadata().commands:
            self._worker_side.execute(command)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """Return the transfers that have ended. vLLM calls this on each step, so it also reports progress."""
        if self._worker is not None:
            self._worker.progress()
        report = self._worker_side.take_report()
        return base.KVConnectorTransferResults(report.sent, report.loaded, report.failed)

    def build_connector_worker_meta(self) -> ReadyRequests | None:
        return ReadyRequests(ready) if (ready := self._worker_side.take_ready()) else None

    def shutdown(self) -> None:
        if self._node is not None:
            self._node.close()

    # Whole prompts move between steps, so no step waits for a layer.

    def wait_for_layer_load(self, layer_name: str) -> None: ...

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None: ...

    def wait_for_save(self) -> None: ...
