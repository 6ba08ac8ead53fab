"""The state machine framework, and the protocols that are written in it. Every decision is made in this package.

- `table.py` has the parts of a machine's table, and `effects.py` the effects that a machine can ask for.
- `machine.py` has `Machine`. `compiler.py` checks and completes its table, and `frozen.py` makes its data read-only.
- `state_tree.py` holds a machine's states, which may be nested.
- `engine.py` applies events, with an `entity_store.py` for each machine and the deadlines of `timers.py`.
- `outcome_store.py` steps a user's machine. It has a `state_index.py`, and logs each event's `outcome.py`.
- `user_store.py` extends it to load the entities that a log holds.
- `replay.py` applies stored records. `stored_data.py` encodes users' data, and `upgrade.py` converts old shapes.
- `encoded_fields.py` lists the fields of a stored value, whose class may have changed.
- `stored_meanings.py` notices a change of code that would give stored values another meaning.
- `graph.py` and `from_graph.py` convert to and from the `transitions` library.
- `peer/` tracks which peers are alive. `room/`, `serving/`, `group/` and `cache/` are the protocols.

It may import `events/`, but nothing that does I/O or reads a clock. The files at the top import no protocol.
"""

from msgspec.structs import replace

from .compiler import DefinitionError
from .effects import Send, Submit, Work
from .from_graph import from_transitions
from .machine import Machine
from .table import (
    FAILED,
    NEW,
    NO_DEADLINE,
    STAY,
    Data,
    Effect,
    Entity,
    Expired,
    Fail,
    State,
    WorkFailed,
    edge,
    ignore,
    reject,
)
from .upgrade import Upgrade

__all__ = [
    "FAILED",
    "NEW",
    "NO_DEADLINE",
    "STAY",
    "Data",
    "DefinitionError",
    "Effect",
    "Entity",
    "Expired",
    "Fail",
    "Machine",
    "Send",
    "State",
    "Submit",
    "Upgrade",
    "Work",
    "WorkFailed",
    "edge",
    "from_transitions",
    "ignore",
    "reject",
    "replace",
]
