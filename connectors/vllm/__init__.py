"""The KV connector that vLLM loads with `kv_connector_module_path`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .connector import KvratchetConnector

__all__ = ["KvratchetConnector"]


def __getattr__(name: str) -> Any:
    """Only `connector` imports vLLM, so that the rest can be tested without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .connector import KvratchetConnector

    return KvratchetConnector
