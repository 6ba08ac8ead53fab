"""The handle on one attempt at a request."""

from typing import Any

from ...events import Failure
from ...events.text import loggable
from ...fsm.serving import room_args
from ...fsm.serving.request import UNFINISHED
from ...fsm.serving.router_protocol import Abandon, Complete, Delivered, Release
from ...fsm.serving.worker_protocol import WORKER_ERROR, Endpoint, Role
from ..handles import check_bytes, check_int
from .receipt import Receipt
from .request_impl import RequestImpl
from .service import check_role


class Attempt:
    """One try at a request, with one worker for each role.

    If you submit a request with `assign=False`, you take each attempt to its workers yourself, and report how it goes
    with `release`, `first_token`, `finish` and `fail`. These never wait, and never affect another attempt. Each returns
    a `Receipt` for the coordinator's answer.
    """

    __slots__ = ("_endpoints", "_key", "_request", "number")

    def __init__(self, request: RequestImpl, view: Any) -> None:
        self.number: int = view.attempts - 1
        """The count of the request's earlier attempts."""
        self._request = request
        self._key: str = view.attempt
        self._endpoints: tuple[Endpoint, ...] = view.endpoints

    @property
    def workers(self) -> dict[Role, Endpoint]:
        """The attempt's workers by role, in the order in which they work."""
        return {endpoint.role: endpoint for endpoint in self._endpoints}

    @property
    def active(self) -> bool:
        """False once the attempt is known to have ended, for example because one of its workers was lost."""
        self._request.backend.host.driver.note_poll()
        entity = self._request.entity
        return entity.state in UNFINISHED and entity.data.attempt == self._key

    def sender_args(self, role: Role) -> dict[str, Any] | None:
        """Return the keyword arguments for `Node.sender` on the worker of that `role`, or None if it sends nothing.

        They are plain JSON values, so that you can pass them to the worker with the request.
        """
        return room_args.sender_args(self._key, self._request.id, role) if check_role(role) in self.workers else None

    def receiver_args(self, role: Role) -> dict[str, Any] | None:
        """Return the keyword arguments for `Node.receiver` on that `role`'s worker, or None if it receives nothing.

        They are plain JSON values, like those of `sender_args`.
        """
        pairs = zip(self._endpoints, self._endpoints[1:], strict=False)
        source = next((earlier.source for earlier, later in pairs if later.role == role), None)
        return room_args.receiver_args(self._key, self._request.id, check_role(role), source)

    def release(self, role: Role, *, tokens: bool = True, kv: bool = True) -> Receipt:
        """Free the load that the attempt has reserved on one worker. Whatever is left is freed when the attempt ends.

        Args:
            role: The worker's role.
            tokens: Whether to free the tokens that it had to compute.
            kv: Whether to free the KV that it had to hold.
        """
        if not (tokens or kv):
            raise ValueError("release needs tokens=True, kv=True or both")
        return self._request.backend.call(self._request, self._key, Release(check_role(role), bool(tokens), bool(kv)))

    def first_token(self) -> Receipt:
        """Report that output is about to reach the client. Call it before any does.

        The request is not retried from then on, and the load of every role but the last is freed.
        """
        return self._request.backend.deliver(self._request, self._key, Delivered())

    def finish(self, result: bytes = b"", *, output_tokens: int | None = None) -> Receipt:
        """End the request with success. After this, `cancel` and leaving the request's `with` block do nothing.

        Args:
            result: Up to 8 MiB, which `Request.wait` returns.
            output_tokens: How many tokens this attempt has generated. A simulation of the log then uses that number.
        """
        count = None if output_tokens is None else check_int(output_tokens, "output_tokens")
        complete = Complete(check_bytes(result, "result"), count)
        self._request.is_finishing = True
        return self._request.backend.deliver(self._request, self._key, complete)

    def fail(self, reason: object, *, role: Role | None = None, retry: bool = True) -> Receipt:
        """Fail the attempt. The request is tried again if it has retries left and has not begun to answer.

        Args:
            reason: What went wrong, such as an exception. It becomes the failure's message.
            role: The worker at fault, which the next attempt avoids if it can. Without it, the next attempt avoids
                all of this attempt's workers.
            retry: Pass False to fail the whole request, with the code `refused`.
        """
        failure = Failure(WORKER_ERROR if retry else "refused", loggable(reason))
        at_fault = None if role is None else check_role(role)
        abandon = Abandon(failure, at_fault, bool(retry) and not self._request.is_delivering)
        return self._request.backend.call(self._request, self._key, abandon)

    def __repr__(self) -> str:
        return f"<Attempt {self.number} of {self._request.id} on {', '.join(e.name for e in self._endpoints)}>"
