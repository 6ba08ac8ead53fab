"""The log stores, and the code that reads them.

A log holds one *stream* for each node name. A stream is a sequence of numbered records, stored in checksummed batches,
with occasional snapshots of the node's state. This package imports only from `events`.

- `store.py`: the interface of a store, its errors, and the batch.
- `locations.py`: opens the right store for a path or a URL.
- `reading.py`, `snapshot.py`, `key_index.py`: decode records and snapshots, and find the batches about a key.
- `memory_log.py`: the store of a node that has no file.
- `sql_log.py`: the base class of the two SQL stores.
- `sqlite_log.py`, `sqlite_connection.py`: the store in a SQLite file.
- `locked_log.py`, `file_lock.py`, `sqlite_files.py`: a running node's SQLite file, locked and restored if removed.
- `private_files.py`: the permissions of log files.
- `postgres_log.py`, `postgres_session.py`: the store in PostgreSQL, with leases for failover.
- `new_names.py`: refuses a node that seems to have been renamed.
- `log_folder.py`, `old_groups.py`: remove old log files, and old worker groups' streams.
"""
