"""The KV connector that vLLM loads with `kv_connector_module_path`.

vLLM makes one connector in its scheduler and one in each rank's process. The scheduler side decides what to send or
load, and passes commands to the worker sides with each step. The worker sides own the rooms, and report back.

    connector.py       vLLM's hooks. No other file imports vLLM.
    scheduler_side.py  Decides what each request sends or loads.
    worker_side.py     Executes those commands on one rank.
    commands.py        The commands, and a request's `kv_transfer_params`.
    settings.py        `kv_connector_extra_config`, and the node and worker made from it.
    log_files.py       One log file for each process, and the removal of old ones.
    limits.py          Refuses unsupported engines at start-up.
    layers.py          Registers vLLM's KV tensors as pools.

These files keep engines or requests that do not match from exchanging KV:

    facts.py           Writes the facts that must match into pool names, and explains a mismatch.
    model.py           The facts of the model. It digests the weights with checkpoints.py.
    formats.py         The facts of each layer's KV.
    labels.py          The label that identifies a request's prompt.

This package imports only the public names of `runtime` and `events`.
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
