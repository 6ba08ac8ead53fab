"""The parts of a connector that do not depend on its engine.

    settings.py     A connector's settings, and the node and the worker made from them.
    addresses.py    Builds a node's address from a host and a port.
    log_files.py    One log file for each process, and the removal of old ones.
    pools.py        Registers a rank's layers as pools, and finds a request's blocks in them.
    commands.py     What an engine's scheduler tells its ranks to send and load.
    transfers.py    Executes those commands on one rank.

These files tell a coordinator what an engine has cached, and the gateway uses them too:

    prefixes.py     Hashes a prompt's prefixes.
    kv_events.py    Follows an engine's KV events.

These files keep engines that do not match from exchanging KV:

    facts.py        Writes the facts that must match into pool names, and explains a mismatch.
    models.py       The facts of a Hugging Face model, and of a LoRA adapter.
    checkpoints.py  Digests a model's weights.

This package imports no engine, and only the public names of `runtime`, `transports` and `events`.
"""
