"""A job runner with back-off on two nodes. Kill either, start it again, and it carries on from its log.

    python examples/job_runner.py runner tcp://127.0.0.1:7101 runner.db
    python examples/job_runner.py boss tcp://127.0.0.1:7100 boss.db tcp://127.0.0.1:7101 "echo one" "false"

The runner runs whatever command it is sent, so keep it on loopback.
"""

import shlex
import signal
import subprocess
import sys

from kvratchet.events import Event, Failure, Message
from kvratchet.fsm import (
    FAILED,
    NEW,
    NO_DEADLINE,
    STAY,
    Data,
    Expired,
    Machine,
    Send,
    State,
    Work,
    edge,
    ignore,
    replace,
)
from kvratchet.runtime import Node

MAX_TRIES = 4


class Ordered(Event):
    """The boss was asked to run a command."""

    command: str
    runner: str


class Run(Message):
    """From the boss: run one try of a job."""

    command: str
    job: str
    number: int


class Exited(Event):
    """The command has exited on the runner."""

    status: int


class Ran(Message):
    """From the runner: the exit status of one try."""

    number: int
    status: int


class Execute(Work):
    """The effect that runs a command. `execute` handles it."""

    command: str


# The boss's side: a job is tried up to MAX_TRIES times, and the pause between tries doubles.


class Job(Data):
    command: str = ""
    runner: str = ""
    tries: int = 1


def ask_runner(job):
    yield Send(job.data.runner, "run", f"{job.key}/{job.data.tries}", Run(job.data.command, job.key, job.data.tries))


def out_of_tries(job, ran):
    return Failure("out_of_tries", f"exit status {ran.status} on try {job.tries}")


JOB = Machine(
    "job",
    data=Job,
    states=[
        State("running", rank=0, deadline=600, owes=ask_runner, waits_for="the runner"),
        State("backing_off", rank=0, deadline=lambda job: 0.1 * 2**job.data.tries),
        State("done", final=True),
    ],
    edges=[
        edge(NEW, Ordered, "running", apply=lambda _, order: Job(order.command, order.runner)),
        ignore("running", Ran, "about an earlier try", when=lambda job, ran: ran.number != job.tries),
        edge("running", Ran, "done", when=lambda _, ran: ran.status == 0),
        edge("running", Ran, "backing_off", when=lambda job, _: job.tries < MAX_TRIES),
        edge("running", Ran, FAILED, failure=out_of_tries),
        edge("backing_off", Expired, "running", apply=lambda job, _: replace(job, tries=job.tries + 1)),
    ],
)


# The runner's side: one entity for each try. A finished one answers a repeat instead of running again.


class Try(Data):
    run: Run | None = None
    status: int = 0


def answer(attempt, _):
    run = attempt.data.run
    yield Send(run.sender, "job", run.job, Ran(run.number, attempt.data.status))


def remember_asker(attempt, run):
    return replace(attempt, run=run)  # A restarted boss is a new peer, so the answer goes to the latest sender.


RUN = Machine(
    "run",
    data=Try,
    states=[
        State(
            "executing",
            rank=0,
            deadline=NO_DEADLINE,
            owes=lambda attempt: [Execute(attempt.data.run.command)],
        ),
        State("exited", final=True),
    ],
    edges=[
        edge(NEW, Run, "executing", apply=remember_asker),
        edge("executing", Run, STAY, apply=remember_asker),
        edge(
            "executing",
            Exited,
            "exited",
            apply=lambda attempt, e: replace(attempt, status=e.status),
            react=answer,
        ),
        edge("exited", Run, STAY, apply=remember_asker, react=answer),
    ],
)


def execute(work):
    try:
        return Exited(subprocess.run(shlex.split(work.command), check=False, timeout=300).returncode)
    except (OSError, subprocess.TimeoutExpired):
        return Exited(127)


def runner(listen, log):
    """Run the commands that a boss sends, until this process is killed."""
    with Node("runner", listen=listen, log=log, durable=True, machines=[RUN], effects={Execute: execute}):
        signal.pause()


def boss(listen, log, runner_address, *commands):
    """Submit each command as a job, wait for all of them, and print how each ended."""
    with Node("boss", listen=listen, log=log, durable=True, machines=[JOB]) as node:
        keys = [f"job-{index}" for index in range(len(commands))]
        for key, command in zip(keys, commands, strict=True):
            node.submit(JOB, key, Ordered(command, runner_address))  # After a restart, this repeat is ignored.
        for key in keys:
            job = node.wait(JOB, key)
            print(f"{key}: {job.failure or 'done'} (tries: {job.data.tries})")


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in ("runner", "boss"):
        sys.exit(__doc__)
    {"runner": runner, "boss": boss}[sys.argv[1]](*sys.argv[2:])
