"""The errors that end a client's request, or one attempt at it."""

import msgspec

from ..events import KvratchetError
from .options import EngineRole

RETRY_AFTER_S = "2"
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class HttpError(KvratchetError):
    """The answer that a client gets in place of a result.

    The message is also logged, so it never quotes a prompt or an engine, which may quote the prompt.

    Args:
        body: An engine's own error, to pass on unchanged.
    """

    def __init__(self, status: int, message: str, *, body: bytes | None = None, retry_after: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after or (RETRY_AFTER_S if status in (429, 503) else None)
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = body or msgspec.json.encode({"error": {"message": message, "type": kind, "code": status}})


class EngineError(KvratchetError):
    """An engine has failed an attempt, which another may serve.

    Args:
        role: The engine at fault, or None if it may be either.
        refusal: What the client gets if every engine is as busy as this one, which has answered 429.
    """

    def __init__(self, message: str, role: EngineRole | None, refusal: HttpError | None = None) -> None:
        super().__init__(message)
        self.role: EngineRole | None = role
        self.refusal = refusal


def cannot_resume(why: str) -> HttpError:
    return HttpError(503, f"the answer was cut off, and cannot be resumed because {why}")


def error_for(
    status: int, body: bytes, engine: str, role: EngineRole | None, retry_after: str | None = None
) -> HttpError | EngineError:
    """Return what an engine's error status means: that the client is at fault, or that the engine is."""
    message = f"{engine} answered {status}"
    if status == 429:
        return EngineError(message, role, HttpError(status, message, body=body, retry_after=retry_after))
    if status in (401, 403):
        return EngineError(f"{message}: give the gateway its key with --engine-api-key", role)
    if 400 <= status < 500 and status != 408:
        return HttpError(status, message, body=body)
    return EngineError(message, role)
