"""The KV connector that vLLM loads with `kv_connector_module_path`.

vLLM makes one connector in its scheduler and one in each rank's process. The scheduler's decides what to send or load,
and passes commands to the ranks with each step. The ranks own the rooms, and report back.

    connector.py       vLLM's hooks.
    limits.py          Refuses unsupported engines at start-up.
    stats.py           The connector's figures in vLLM's metrics.

In the scheduler:

    scheduler_side.py  Reads each request's `kv_transfer_params`, and passes it to sends.py or loads.py.
    sends.py           Offers a request's KV in the step that computes its last token.
    loads.py           Decides when a request loads its KV.
    tables.py          Finds what a consumer needs in each of a request's block tables.
    labels.py          The label that identifies a request's prompt.

On each rank:

    rank.py            Opens the rank's node, pools and worker.
    layers.py          Describes vLLM's KV tensors, with pages.py for attention and states.py for recurrent layers.
    formats.py         How each attention layer's KV is stored.
    model.py           The facts of the model.

Only connector.py, rank.py and stats.py import vLLM. The package also imports `connectors.common`, and the public names
of `runtime`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .connector import KvratchetConnector

__all__ = ["KvratchetConnector"]


def __getattr__(name: str) -> Any:
    """Import the connector on first use, so that the other modules can be imported without vLLM."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .connector import KvratchetConnector

    return KvratchetConnector
