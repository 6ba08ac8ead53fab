"""The gateway's Prometheus metrics, and its access log."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily

from ..runtime import Endpoint, Metrics, Node
from .fleet import Fleet
from .reply import Reply

CLIENT_LEFT = 499
"""The status that is logged for a request whose client did not wait for its end, as nginx does."""
_FIRST_TOKEN_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60)
_GAP_BUCKETS_S = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
_BY_WORKER = ("model", "worker", "role")
_FORGET_AFTER_S = 600
_MAX_UNWRITTEN_LINES, _WRITE_EVERY_S = 100_000, 0.1


class Series:
    """The metrics of one model on one worker."""

    def __init__(self, telemetry: "Telemetry", labels: tuple[str, str, str]) -> None:
        self.first_token = telemetry.first_tokens.labels(*labels).observe
        self.gap = telemetry.gaps.labels(*labels).observe
        self.listed_at = time.monotonic()
        self._attempts, self._labels = telemetry.attempts, labels
        self._prompt_tokens = telemetry.prompt_tokens.labels(*labels)
        self._output_tokens = telemetry.output_tokens.labels(*labels)

    def count_attempt(self, outcome: str) -> None:
        self._attempts.labels(*self._labels, outcome).inc()

    def count_tokens(self, prompt: int, output: int) -> None:
        self._prompt_tokens.inc(prompt)
        self._output_tokens.inc(output)


class Telemetry:
    """Counts what the gateway does, and writes one line of JSON for each request to standard output."""

    def __init__(self, node: Node, fleet: Fleet) -> None:
        disable_created_metrics()  # They would add a series of timestamps for each counter and histogram.
        registry = self._registry = CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, labels, "kvratchet_gateway", registry=registry)

        def histogram(name: str, about: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, about, _BY_WORKER, "kvratchet_gateway", registry=registry, buckets=buckets)

        self.attempts = counter("attempts", "Calls to a worker, by outcome", *_BY_WORKER, "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished attempts", *_BY_WORKER)
        self.output_tokens = counter("output_tokens", "Output tokens of finished attempts", *_BY_WORKER)
        self.first_tokens = histogram("time_to_first_token_seconds", "From a stream's arrival", _FIRST_TOKEN_BUCKETS_S)
        self.gaps = histogram("inter_token_latency_seconds", "Between a stream's tokens", _GAP_BUCKETS_S)
        self.open_requests = Gauge("open_requests", "Requests under way", (), "kvratchet_gateway", registry=registry)
        self._requests = counter("requests", "Ended requests, by status", "model", "route", "status")
        self._resumptions = counter("resumptions", "Streams that went on after they were cut off", "model")
        self._series: dict[tuple[str, str, str], Series] = {}
        self._fleet = fleet
        ProcessCollector(registry=registry)
        registry.register(Metrics(node))  # pyright: ignore[reportArgumentType]
        registry.register(self)  # pyright: ignore[reportArgumentType]
        # A reader that falls behind must not hold up the requests, so a thread writes, and old lines may be dropped.
        self._lines: deque[bytes] = deque(maxlen=_MAX_UNWRITTEN_LINES)
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_lines, name="kvratchet-access-log", daemon=True)
        self._writer.start()

    def series(self, model: str, worker: Endpoint) -> Series:
        labels = model, worker.name, worker.role
        return self._series.get(labels) or self._series.setdefault(labels, Series(self, labels))

    def record(self, reply: Reply, route: str) -> None:
        """Count and log a request that has ended. `route` is its path, or a label for many paths."""
        http, error, first_token_at = reply.http, reply.error, reply.first_token_at
        status = reply.response.status if reply.response is not None and reply.is_complete else CLIENT_LEFT
        if error:
            status = error.status
        self._requests.labels(reply.model, route, status).inc()
        if reply.resumptions:
            self._resumptions.labels(reply.model).inc(reply.resumptions)
        line = {
            "time": datetime.now(UTC),
            "id": reply.id,
            "client": http.remote,
            "route": route,
            "model": reply.model or None,
            "status": status,
            "workers": reply.workers,
            "attempts": reply.attempts,
            "resumptions": reply.resumptions,
            "prompt_tokens": reply.prompt_tokens,
            "output_tokens": reply.output_tokens,
            "first_token_ms": first_token_at and round(1000 * (first_token_at - reply.began_at), 1),
            "ms": round(1000 * (time.monotonic() - reply.began_at), 1),
            "error": error and str(error),
        }
        self._lines.append(msgspec.json.encode(line) + b"\n")

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def forget_gone_workers(self, now: float) -> None:
        """Drop the series of workers that left long ago. An engine without a name has a new one at each start."""
        listed = {worker.name for worker in self._fleet.workers}
        for labels, series in list(self._series.items()):
            if labels[1] in listed:
                series.listed_at = now
            elif now - series.listed_at > _FORGET_AFTER_S:
                del self._series[labels]
                for metric in (self.prompt_tokens, self.output_tokens, self.first_tokens, self.gaps):
                    metric.remove(*labels)
                for outcome in ("done", "failed", "refused", "cancelled"):
                    with suppress(KeyError):
                        self.attempts.remove(*labels, outcome)

    def collect(self) -> Iterator[Metric]:
        """Yield the workers' status and load. `prometheus_client` calls this on each scrape."""
        in_order = sorted(self._fleet.distinct_workers(), key=lambda worker: worker.serving)
        workers = {(worker.name, worker.role): worker for worker in in_order}
        for field, about in {
            "serving": "1 while the worker gets requests",
            "requests": "Attempts that hold a reservation on the worker",
            "tokens": "Tokens that the worker has yet to compute",
            "kv": "Tokens of KV that are reserved on the worker",
        }.items():
            family = GaugeMetricFamily(f"kvratchet_gateway_worker_{field}", about, labels=_BY_WORKER)
            for (name, role), worker in workers.items():
                family.add_metric([self._fleet.model_of(worker.endpoint), name, role], getattr(worker, field))
            yield family

    def close(self) -> None:
        self._closing.set()
        self._writer.join(1)

    def _write_lines(self) -> None:
        is_closing = False
        while not is_closing:
            is_closing = self._closing.wait(_WRITE_EVERY_S)
            data = b"".join([self._lines.popleft() for _ in range(len(self._lines))])
            with suppress(OSError):
                while data:
                    data = data[os.write(sys.stdout.fileno(), data) :]
