"""The router through which the simulated clients call a real coordinator. It resumes answers that are cut off."""

from collections.abc import Iterator
from contextlib import suppress

from ...events import LogError
from ...fsm.serving.reservation import PATCH_PIXELS
from ...fsm.serving.worker_protocol import Task
from ...runtime import Coordinator, Node, Request, RequestError
from ..direct.coordinator import Ending
from .clients import Clients


class EmbeddedRouter:
    """The `Frontend` of the full path. It keeps the requests that have not ended in `in_progress`."""

    def __init__(
        self, node: Node, coordinator: Coordinator, clients: Clients, in_progress: set[Request], *, resumes: bool
    ) -> None:
        self.now, self.sleep = node.now, self._sleep_and_resume if resumes else node.sleep
        self._coordinator, self._clients, self._in_progress, self._resumes = coordinator, clients, in_progress, resumes
        self._cut_off: dict[str, Ending] = {}
        """By id, how the latest part of a resumed request ended, with the attempts and the first token of all parts."""
        self._endings: list[Ending] = []

    def submit(self, task: Task) -> None:
        request = self._coordinator.submit(
            task.id,
            prompt_tokens=task.prompt_tokens,
            output_tokens=task.output_tokens,
            block_hashes=task.block_hashes,
            images=[(PATCH_PIXELS, PATCH_PIXELS * task.image_tokens)] if task.image_tokens else (),
            disaggregate=task.disaggregate,
            max_wait=task.max_wait_s,
            resumable=self._resumes,
        )
        self._in_progress.add(request)

    def take_endings(self, timeout: float | None) -> list[Ending]:
        endings, self._endings = self._endings, []
        return [*endings, *self._follow(0 if endings else timeout)]

    def _sleep_and_resume(self, seconds: float) -> None:
        until = self.now() + seconds
        while (left := until - self.now()) > 1e-9:
            self._endings += self._follow(left)

    def _follow(self, timeout: float | None) -> Iterator[Ending]:
        """Wait up to `timeout` for some change, and yield the requests that have ended for good."""
        for request in self._coordinator.changes(timeout):
            if request.ended_at is None or request not in self._in_progress:
                continue
            self._in_progress.remove(request)
            workers = tuple(request.attempt.workers.values()) if request.attempt else ()
            ending = Ending(
                request.id, request.attempts, workers, request.first_token_at, request.ended_at, request.failure
            )
            if earlier := self._cut_off.pop(request.id, None):
                if request.first_token_at is not None:
                    self._clients.resumed(request.first_token_at - earlier.at)
                ending.attempts, ending.first_token_at = ending.attempts + earlier.attempts, earlier.first_token_at
            if self._resumes and request.failure and request.first_token_at is not None:
                with suppress(RequestError, LogError):
                    self._in_progress.add(request.resume(self._clients.delivered_tokens(request.id)))
                    self._cut_off[request.id] = ending
                    continue
            yield ending
