"""The serving protocol: how a coordinator routes requests to workers, retries them, and tracks load and health.

A *router* submits requests. It is either embedded in the coordinator's process or remote. A *worker* is an engine with
one role. An *attempt* is one try at a request, and holds one *reservation* of load on the worker of each role.

Machines on the coordinator:

    request.py            A client's request, through its queueing and its retries.
    attempt.py            One try at a request. Its reservations are defined in reservation.py.
    worker.py, router.py  One registration of a worker, or of a remote router. They share membership.py.
    coordinator.py        The identity of a durable coordinator.

Also on the coordinator, the decisions that need more than one entity. Their state is not logged, but their results are:

    dispatcher.py         Routes requests, queues them, and lets draining workers leave. It owns the next six.
    request_queue.py      Orders the waiting requests, and finds those that would wait too long.
    worker_choice.py      Picks a route from routes.py, and asks the policy in policies.py for its workers.
    load_tracker.py       Sums each worker's reservations, and bounds its queue with engine_queue.py.
    worker_index.py       Keeps the available workers sorted by load.
    worker_loss.py        Fails the work of a lost worker or router.
    failure_tracker.py    Takes out a worker that fails one request after another.
    stall_detector.py     Finds workers that are alive but make no progress.

Machines on a worker or a remote router:

    registration.py       On both: the registration with the coordinator.
    assignment.py         On a worker: its part in one attempt.
    router_request.py     On a remote router: its copy of a request.
    router_call.py        On a remote router: a call about an attempt, until it is answered.

On every side:

    worker_protocol.py    The messages between a coordinator and its workers. Routers register with them too.
    router_protocol.py    The messages between a coordinator and its routers.
    unlogged_messages.py  Probes, cache reports and worker lists, which are not logged.
    resumption.py         Decides whether an answer that was cut off goes on in a new request.
    payloads.py           Keeps requests' payloads in memory and out of the log.
    room_args.py          The arguments with which an attempt's workers open their rooms.

One request from a remote router, without faults:

    router               coordinator                  prefill         decode
      |-- Book -------------->|                          |               |    The request is queued, and routed.
      |                       |-- Assign --------------->|               |    An attempt begins.
      |                       |-- Assign ------------------------------->|
      |<- Standing(running) --|                          |== KV, in a ==>|
      |                       |<- Producing, Finished ---|     room      |    Prefill's reservation is freed.
      |                       |<- Producing -----------------------------|    First token: no more retries.
      |<- Standing(streaming)-|                          |               |
      |                       |<- Finished ------------------------------|    The attempt and the request are done.
      |<- Standing(done) -----|                          |               |

Each message is re-sent until it is answered: `Book` by `Standing`, `Standing` by `StandingSeen`, `Assign` by any report
of the worker, and `Producing`, `Finished` and `GaveUp` by `Noted`. If the attempt fails, the coordinator sends `Cancel`
to its unfinished workers, and the request may begin another. With `assign=False` the workers get none of these
messages. The router then takes the request to them itself, and reports with `Release`, `Delivered`, `Complete` or
`Abandon`. An embedded router makes the same calls directly, and needs no `Book` or `Standing`.

This package imports `events` and the rest of `fsm`.
"""
