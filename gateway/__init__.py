"""The gateway: an OpenAI-style HTTP server in front of the engines. `kvratchet gateway` runs it.

It only translates between HTTP and a coordinator, which makes the decisions. A request passes through these files:

    server.py        Starts and stops everything. connections.py drops clients that stall.
    routes.py        The routes and the API key.
    bodies.py        Reads a request's body, and removes or refuses what a client may not ask of an engine.
    fleet.py         Knows which engines have which models.
    sizing.py        Counts and hashes the prompt, and estimates the length of the answer.
    exchange.py      Submits the request, and tries and resumes it until it is answered.
    attempts.py      Takes one attempt to its prefill and decode engines.
    answers.py       Passes an engine's answer on to the client, through reply.py.
    completions.py   Does that for streamed completions, and joins the parts of one that was resumed.
    transcript.py    Remembers such a stream's tokens, and writes the request that continues it.
    tokenizer.py     Has engines convert between text and token ids for that.
    telemetry.py     The metrics and the access log.

Beside them:

    options.py       The gateway's settings.
    engine.py        One engine's server, and what is known of its health. engine_client.py calls it.
    dialects/        What differs between vLLM's API and SGLang's.
    sidecar.py       Registers an engine that was given by its URL as a worker.
    errors.py        The errors that end a request or an attempt.

This package may import `connectors/common`, and only the public names of `runtime` and `events`.
"""
