"""Implements vLLM's connector hooks by passing them to the scheduler side or to a rank."""

# vLLM is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from ..common.commands import Command
from ..common.settings import Settings, read_settings
from .limits import check_engine
from .rank import Rank
from .scheduler_side import SchedulerSide
from .stats import PromMetrics, Stats
from .tables import BlockTables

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
    """From each rank to the scheduler, at start-up: the peer id of the rank's node, and the format of its KV."""

    peer: str
    kv_format: str


class KvratchetConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """A vLLM KV connector that moves each prompt's KV from a prefill engine to a decode engine.

    vLLM makes the instances and calls their methods. To use it, set `kv_connector` to `"KvratchetConnector"` and
    `kv_connector_module_path` to `"kvratchet.connectors.vllm"` in `--kv-transfer-config`. Its settings go in
    `kv_connector_extra_config`. A version of vLLM that it was not tested with gets a warning.

    Raises:
        ValueError: A setting is unknown or invalid, or the engine is not supported. Context parallelism, sleep mode,
            HiSparse and ReplaySSM are refused at start-up.
    """

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = _settings_of(vllm_config.kv_transfer_config)
        self._rank: Rank | None = None
        self._stats, self._held = Stats(), 0
        check_engine(vllm_config, self._settings)
        if role is base.KVConnectorRole.SCHEDULER and vllm.__version__.partition("+")[0] not in TESTED_VERSIONS:
            tested = " and ".join(TESTED_VERSIONS)
            _logger.warning("kvratchet's connector was tested with vLLM %s, not %s", tested, vllm.__version__)

    # What it needs and can do

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Prefer heads before tokens, which makes each rank's share of a block contiguous. Any layout works."""
        return None if vllm_config.model_config is None or vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Return how the KV memory is used: TCP copies it in this process, and other transports register it."""
        copies = _settings_of(kv_transfer_config).transport == "tcp"
        return base.KVCacheAccess.IN_PROCESS if copies else base.KVCacheAccess.REGISTERS

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """A load always brings the recurrent state, so cached attention blocks are of use without it."""
        return True

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(range(len(self._kv_cache_config.kv_cache_groups)))

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        draft_tokens = max(0, self._vllm_config.num_prefill_lookahead_tokens - 1)
        self._scheduler_side = SchedulerSide(self._vllm_config, BlockTables(kv_cache_manager, draft_tokens))

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Source]) -> None:
        self._scheduler_side.source, self._scheduler_side.kv_format = metadata[0, 0].peer, metadata[0, 0].kv_format

    def on_new_request(self, request: Any) -> None:
        self._scheduler_side.add_request(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler_side.loads.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler_side.loads.allocated(request, num_external_tokens)

    def has_pending_block_frees(self) -> bool:
        """Keep vLLM from preempting a request while its last step is under way."""
        return self._scheduler_side.sends.has_offers_under_way()

    def has_pending_push_work(self) -> bool:
        """Keep vLLM stepping until the ranks have every command."""
        return bool(self._scheduler_side.commands)

    def build_connector_meta(self, scheduler_output: Any) -> Commands:
        return Commands(self._scheduler_side.take_commands(scheduler_output))

    def update_connector_output(self, connector_output: Any) -> None:
        ready, loaded = connector_output.kv_connector_worker_meta, connector_output.finished_recving
        self._scheduler_side.loads.record_reports(ready=ready.requests if ready else (), loaded=loaded or ())
        self._scheduler_side.sends.record_reports(connector_output.finished_sending or ())

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler_side.finish(request)

    request_finished = request_finished_all_groups

    def reset_cache(self) -> bool:
        return self._scheduler_side.reset()

    # On each rank

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._rank = Rank(self._vllm_config, self._kv_cache_config, kv_caches, self._settings)
        self._transfers, self._worker = self._rank.transfers, self._rank.worker

    def get_handshake_metadata(self) -> Source | None:
        return self._rank and Source(self._rank.node.peer, self._rank.kv_format)

    def bind_connector_metadata(self, connector_metadata: Commands) -> None:
        """Execute the step's commands. This hook comes before the forward pass, so no load waits for that."""
        super().bind_connector_metadata(connector_metadata)
        self._transfers.end_step()  # With a draft model, vLLM 0.32 calls `wait_for_save` only on the last stage.
        for command in connector_metadata.commands:
            self._transfers.execute(command)
        if self._worker is not None:
            self._worker.progress()

    def wait_for_save(self) -> None:
        """Start the sends of the prompts that this step completes. This hook follows the drafter."""
        self._transfers.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """Return the transfers that have ended. vLLM calls this in each step, and between steps."""
        results = base.KVConnectorTransferResults()
        for ended in self._transfers.take_ended():
            self._stats.add(ended)
            (results.finished_sending if ended.direction == "send" else results.finished_recving).add(ended.request)
            if ended.direction == "load" and ended.outcome != "success":
                results.failed_recving.add(ended.request)
        return results

    def build_connector_worker_meta(self) -> ReadyRequests | None:
        return ReadyRequests(ready) if (ready := self._transfers.take_ready()) else None

    def shutdown(self) -> None:
        if self._rank is not None:
            self._rank.node.close()

    # Whole prompts move between steps, so no step waits for a layer.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None: ...

    def wait_for_layer_load(self, layer_name: str) -> None: ...

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None: ...

    # Metrics

    def get_kv_connector_stats(self) -> Stats | None:
        held = self._transfers.count_held() if self._rank else 0
        stats, self._stats = self._stats, Stats()
        stats.data["newly_held"], self._held = held - self._held, held
        return None if stats.is_empty() else stats

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> PromMetrics:
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def _settings_of(transfer_config: Any) -> Settings:
    return read_settings(transfer_config.kv_connector_extra_config, "kv_connector_extra_config")


# `MultiConnector` looks its connectors up by name when it reads their figures.
with suppress(ValueError):
    KVConnectorFactory.register_connector(KvratchetConnector.__name__, __name__, KvratchetConnector.__name__)
