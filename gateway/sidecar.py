"""Registers an engine that was given by its URL with the coordinator, and reports its health for it."""

import asyncio
import logging
import re
import time
from contextlib import suppress

from ..connectors.common.kv_events import follow_kv_events
from ..connectors.common.prefixes import BLOCK_TOKENS
from ..runtime import Node, Worker
from .dialects import Description
from .engine import PROBE_EVERY_S, Engine
from .engine_client import CallError
from .options import EngineRole, Options

_MAX_HOST_CHARACTERS = 120
_LOOK_FOR_PROGRESS_S = 5
_TRY_A_TOKEN_SHARE = 0.25
"""The share of the stall timeout after which an engine that shows no progress is asked for a token."""

_logger = logging.getLogger("kvratchet.gateway")


class Sidecar:
    """The workers of one engine, one for each of its data-parallel replicas. They exist once it has answered."""

    def __init__(self, node: Node, coordinator: str, engine: Engine, role: EngineRole, options: Options) -> None:
        self.engine = engine
        self.role: EngineRole = role
        self.workers: list[Worker] = []
        self.trouble = engine.trouble
        """Why the engine is out of service, or None."""
        self._node, self._coordinator, self._options = node, coordinator, options
        self._description: Description | None = None
        self._changed = asyncio.Event()
        self._progress: float | None = None
        self._looked_at = self._tried_at = 0.0
        self._has_warned = False

    def engine_changed(self) -> None:
        """Take the engine out of service at once if it is in trouble. Only `watch` brings it back."""
        if self.engine.trouble is not None:
            self._set_trouble(self.engine.trouble)
        self._changed.set()

    async def watch(self) -> None:
        """Keep the workers in step with the engine, until this is cancelled."""
        while True:
            self._changed.clear()
            engine, known = self.engine, self._description
            if engine.trouble is None and (self.trouble is not None or known is None or known.model != engine.model):
                self._set_trouble(await self._bring_into_service() or engine.trouble)
            elif engine.trouble is None and await self._has_progressed():
                for worker in self.workers:
                    worker.progress()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), PROBE_EVERY_S)

    def _set_trouble(self, trouble: str | None) -> None:
        self.trouble = trouble
        for worker in self.workers:
            worker.report_trouble(trouble)

    async def _bring_into_service(self) -> str | None:
        """Register the engine, which may have restarted with other settings. Return why that failed, if it did."""
        try:
            description = await self.engine.dialect.describe(self.engine.model or "", self.role)
            if description.lacks_connector:
                self._warn_of_missing_connector()
            if description != self._description:
                self._register(description)
        except (CallError, TimeoutError, ValueError) as error:
            return f"it could not be registered: {str(error) or 'it did not answer in time'}"
        return None

    def _warn_of_missing_connector(self) -> None:
        """Warn, once. The engine is not refused, since its answers are right, and another connector may move its KV."""
        if not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "warning: %s is given as --%s, but runs without KvratchetConnector. Unless another connector moves its"
                " KV, prompts are computed twice, by prefill and again by decode. Start it with our connector in"
                " --kv-transfer-config, or give it as --union",
                self.engine.name,
                self.role,
            )

    def _register(self, description: Description) -> None:
        for worker in self.workers:
            worker.close()
        self.workers, self._description = [], None
        address, has_replicas = self.engine.address, len(description.cache_tokens) > 1
        host = re.sub(r"[^A-Za-z0-9_.-]", "-", address.host)[:_MAX_HOST_CHARACTERS]
        for replica, cache_tokens in enumerate(description.cache_tokens):
            worker = Worker(
                self._node,
                self.role,
                coordinator=self._coordinator,
                instance=host + f"-dp{replica}" * has_replicas,
                endpoint_id=address.port,
                host=address.host,
                port=address.port,
                replica=replica if has_replicas else None,
                models=[description.model],
                kv_format=description.kv_format,
                can_prefill=description.can_prefill,
                max_requests=self._options.max_requests,
                block_tokens=BLOCK_TOKENS,
            )
            self.workers.append(worker)
            worker.estimate_cache(cache_tokens)
            for source in description.event_sources[replica : replica + 1]:
                follow_kv_events(worker, source, address.host, cache_tokens)
        self._description = description

    async def _has_progressed(self) -> bool:
        """Return whether the engine has computed lately. Its metrics also show work that this gateway cannot see."""
        engine, now = self.engine, time.monotonic()
        if now - engine.heard_at <= PROBE_EVERY_S:
            return True
        if now - self._looked_at >= _LOOK_FOR_PROGRESS_S:
            before, self._progress, self._looked_at = self._progress, (await engine.dialect.gauges()).progress, now
            if self._progress is not None:
                return self._progress != before
        if self._progress is not None or engine.open_streams:
            return False
        if not engine.open_requests:
            self._tried_at = now
        elif now - self._tried_at < _TRY_A_TOKEN_SHARE * self._options.stall_timeout:
            return False
        else:  # Without metrics or streams, only a request of our own tells a long answer from a hang.
            self._tried_at = now
            with suppress(CallError, TimeoutError):
                return await engine.dialect.makes_a_token(engine.model or "")
            return False
        return True
