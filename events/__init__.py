"""Events, the records that machines make of them, and the logs that store the records.

This is the lowest layer, so it imports no other package of kvratchet. Small definitions live here too if both `fsm` and
`transports` need them.

- `event.py`, `record.py`: the base classes of events, and the log's record.
- `codec.py`: the encoding of events and control messages.
- `peers.py`: the format of peer ids.
- `tiers.py`, `window.py`: descriptions of block copies and partial writes.
- `errors.py`, `extras.py`, `text.py`: the base exception, missing dependencies, and the escaping of users' text.
- `log/`: the log stores and their readers.
"""

from .errors import KvratchetError
from .event import Event, Failure, Message
from .log.reading import read_log
from .log.store import LogError
from .record import Record

__all__ = ["Event", "Failure", "KvratchetError", "LogError", "Message", "Record", "read_log"]
