"""The connector's figures, in vLLM's periodic log line and in its Prometheus metrics. Each rank's transfer counts."""

# vLLM is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

from dataclasses import dataclass
from typing import Any

from prometheus_client import Counter, Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from ..common.transfers import Ended

_BUCKETS_S = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)


@dataclass
class Stats(KVConnectorStats):
    """What has happened since the last report. vLLM passes `data` between its processes."""

    def __post_init__(self) -> None:
        self.data = {"ended": [], "newly_held": 0} | self.data

    def add(self, ended: Ended) -> None:
        self.data["ended"].append([ended.direction, ended.outcome, ended.loaded_bytes, ended.seconds])

    def reset(self) -> None:
        self.data = Stats().data

    def aggregate(self, other: Any) -> "Stats":
        self.data = {key: value + other.data[key] for key, value in self.data.items()}
        return self

    def reduce(self) -> dict[str, int | float]:
        succeeded = [entry for entry in self.data["ended"] if entry[1] == "success"]
        loads = [(size, seconds) for direction, _, size, seconds in succeeded if direction == "load"]
        return {
            "sent": len(succeeded) - len(loads),
            "loaded": len(loads),
            "failed": len(self.data["ended"]) - len(succeeded),
            "loaded MB": round(sum(size for size, _ in loads) / 1e6, 1),
            "mean load ms": round(1000 * sum(seconds for _, seconds in loads) / max(1, len(loads)), 1),
        }

    def is_empty(self) -> bool:
        return not any(self.data.values())


class PromMetrics(KVConnectorPromMetrics):
    """Adds `Stats` to the metrics that vLLM's HTTP server exports."""

    def __init__(self, config: Any, kinds: dict[Any, Any], labels: list[str], values: dict[int, list[object]]) -> None:
        super().__init__(config, kinds, labels, values)
        self._transfers = kinds[Counter](
            "vllm:kvratchet_transfers", "Transfers that have ended on a rank", [*labels, "direction", "outcome"]
        )
        self._bytes = kinds[Counter]("vllm:kvratchet_loaded_bytes", "Bytes of successful loads", labels)
        self._seconds = kinds[Histogram](
            "vllm:kvratchet_load_seconds", "Time from naming a load's blocks to its success", labels, buckets=_BUCKETS_S
        )
        self._held = kinds[Gauge](
            "vllm:kvratchet_held_transfers", "Failed transfers that still keep blocks", labels, multiprocess_mode="sum"
        )
        for engine in values.values():  # A series shows from the first use of its labels on.
            for metric in (self._bytes, self._seconds, self._held):
                metric.labels(*engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        self._held.labels(*engine).inc(transfer_stats_data["newly_held"])
        for direction, outcome, size, seconds in transfer_stats_data["ended"]:
            self._transfers.labels(*engine, direction, outcome).inc()
            if (direction, outcome) == ("load", "success"):
                self._bytes.labels(*engine).inc(size)
                self._seconds.labels(*engine).observe(seconds)
