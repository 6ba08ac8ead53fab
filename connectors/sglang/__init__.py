"""The transfer backend that SGLang loads for `--disaggregation-transfer-backend kvratchet`.

SGLang runs a scheduler on each rank. Each scheduler has one manager, makes a sender or a receiver for each request,
and agrees with the other ranks on what those report.

    plugin.py       The entry point, which SGLang calls in each of its processes.
    hooks.py        Joins the backend to SGLang, in a server that has chosen it.
    limits.py       Refuses unsupported settings at start-up.
    samples.py      Gives each sample of a request with `n` above 1 its own room.

On each rank:

    manager.py      Opens the rank's node, pools and worker.
    addresses.py    Where the server's nodes listen.
    layers.py       Describes SGLang's KV buffers, with mamba.py for recurrent layers.
    model.py        The facts of the model, and the label of a request.
    transfer.py     What a request's two sides share: the room, and the cause of its failure.
    sender.py       The prefill side of a request.
    receiver.py     The decode side.
    first_token.py  Carries the buffers that describe the first token, as a room's metadata.

The package imports SGLang, `connectors.common`, and the public names of `runtime`.
"""

BACKEND = "kvratchet"
