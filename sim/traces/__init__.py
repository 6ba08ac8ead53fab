"""Traces: when requests arrive and how many tokens they have, read from files or generated.

- `trace.py`: a trace in memory.
- `reader.py`: `read_trace`, which reads any supported file.
- `lines.py`, `tables.py`, `cells.py`: split text into lines, rows and values, in that order.
- `formats.py`, `units.py`: the known formats, and the check of their unit of time.
- `recordings.py`, `retention.py`: traces from logs and from benchmark tools, and what a log has dropped.
- `agent_sessions.py`: WEKA's traces of coding agents.
- `generator.py`: synthetic chat traffic.
- `profile.py`: the statistics that `kvratchet trace` prints.

This package may import `sim/inputs.py`, `sim/figures.py`, `fsm` and `events`. It does not use the simulated world.
"""
