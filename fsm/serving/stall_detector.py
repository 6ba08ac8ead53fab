"""Finds workers that answer heartbeats but make no progress on their work.

The same probes also go to routers. They reveal any worker or router whose `Leave` never arrived.
"""

import math
from dataclasses import dataclass
from typing import Any

from ...events.event import Failure
from .. import Entity, Machine
from ..engine import Engine
from .attempt import ATTEMPT, UNFINISHED
from .load_tracker import LoadTracker, WorkerLoad
from .router import LIVE, ROUTER
from .unlogged_messages import Probe, Pulse
from .worker import WORKER, Moving, Stalled

_PROBES_PER_TIMEOUT = 4
_MAX_PROBE_INTERVAL_S = 30


@dataclass(slots=True)
class _ProgressSample:
    """A worker's count of progress, and what has happened since that count last rose."""

    progress: int
    probes_without_progress: int = 0
    """The number of probes that the worker has answered while it had work to do."""
    counted_beat: int = -1
    """The `beat` of the last probe that was counted in `probes_without_progress`."""
    stalls: int = 0
    """The number of times that it was declared stalled. Each one doubles the wait for another chance."""
    unread_pulses: int = 0
    """The number of pulses in a row which said that the engine has not read its changes."""


class StallDetector:
    """Probes workers, and submits `Stalled` and `Moving` according to their answers.

    Time is counted in the coordinator's own heartbeats, so a pause of the coordinator makes no worker look stalled.
    """

    def __init__(self, engine: Engine, load_tracker: LoadTracker, stall_s: float, heartbeat_s: float) -> None:
        self.beats = 0
        self._engine = engine
        self._loads = load_tracker.loads
        self._stall_s = stall_s
        self._beats_to_stall = stall_s / heartbeat_s
        self._beats_to_probe = max(1, int(min(stall_s / _PROBES_PER_TIMEOUT, _MAX_PROBE_INTERVAL_S) / heartbeat_s))
        self._samples: dict[WorkerLoad, _ProgressSample] = {}
        self._busy: set[WorkerLoad] = set()
        """The busy workers whose answer to the latest probe has not been counted yet."""
        self._stalled: dict[WorkerLoad, int] = {}
        """For each stalled worker, the heartbeat from which it may have another chance."""

    def beat(self) -> list[tuple[str, Probe]]:
        """Count one heartbeat, and return the probes to send, each with its peer."""
        self.beats += 1
        self._stalled = {load: beat for load, beat in self._stalled.items() if load.key in self._loads}
        if self.beats % self._beats_to_probe:
            return [self._probe(WORKER, load.worker) for load in self._stalled]
        self._samples = {load: sample for load, sample in self._samples.items() if load.key in self._loads}
        self._busy = self._busy_workers()
        routers = [router for router in self._engine.store(ROUTER).open.values() if router.state == LIVE]
        probes = [self._probe(WORKER, load.worker) for load in self._loads.values()]
        return probes + [self._probe(ROUTER, router) for router in routers]

    def handle_report(self, load: WorkerLoad, pulse: Pulse, now: float) -> None:
        """Handle a worker's answer to a probe."""
        progress, sample = pulse.steps + load.advances, self._samples.get(load)
        has_progressed = sample is None or progress > sample.progress
        if sample is None or has_progressed:
            sample = self._samples[load] = _ProgressSample(progress)
        # An idle engine that reads its changes again after a long gap has recovered, though it has no step to report.
        has_recovered = sample.unread_pulses > 1 and not pulse.deaf and load not in self._busy
        sample.unread_pulses = sample.unread_pulses + 1 if pulse.deaf else 0
        if load in self._stalled:
            # Its work was cancelled, so the engine may have no way to show progress. It gets another chance instead.
            if has_progressed or (not pulse.deaf and pulse.beat >= self._stalled[load]):
                del self._stalled[load]
                self._engine.submit(WORKER, load.key, Moving(), now)
        elif pulse.waiting or has_recovered:
            sample.probes_without_progress = 0
        elif sample.counted_beat < pulse.beat == self.beats - self.beats % self._beats_to_probe:
            self._count_probe(load, sample, pulse.beat, now)

    def _count_probe(self, load: WorkerLoad, sample: _ProgressSample, beat: int, now: float) -> None:
        """Count a probe that found no progress, and declare the worker stalled once there have been too many."""
        if self._is_overdue(sample):  # It has used up the extra time that it was given below.
            self._stall(load, sample, now)
        elif load in self._busy:
            self._busy.remove(load)
            was_idle = sample.counted_beat < beat - self._beats_to_probe
            # Idle periods do not reset the count, or clients that give up early would hide a stall.
            sample.probes_without_progress += 1
            sample.counted_beat = beat
            # A worker may have recovered while it was idle, so it then has until the next probe to show progress.
            if self._is_overdue(sample) and not was_idle:
                self._stall(load, sample, now)

    def _is_overdue(self, sample: _ProgressSample) -> bool:
        return (sample.probes_without_progress - 1) * self._beats_to_probe >= self._beats_to_stall

    def _stall(self, load: WorkerLoad, sample: _ProgressSample, now: float) -> None:
        self._stalled[load] = self.beats + math.ceil(self._beats_to_stall * 2**sample.stalls)
        sample.stalls, sample.probes_without_progress = sample.stalls + 1, 0
        why = f"{load.endpoint.name} has work, but has reported no progress() for {self._stall_s:g} s"
        self._engine.submit(WORKER, load.key, Stalled(Failure("stalled", why, load.worker.data.peer)), now)

    def _probe(self, machine: Machine[Any], member: Entity[Any]) -> tuple[str, Probe]:
        return member.data.peer, Probe("worker" if machine is WORKER else "router", member.key, self.beats)

    def _busy_workers(self) -> set[WorkerLoad]:
        """Return the workers that have work.

        A worker with assignments reports for itself when it is waiting for another. Without assignments it cannot know,
        so only the first role that still holds tokens counts as busy.
        """
        workers: set[str] = set()
        for attempt in self._engine.store(ATTEMPT).open.values():
            if attempt.state in UNFINISHED:
                reservations = attempt.data.legs
                if not attempt.data.task.assign:
                    reservations = (next((each for each in reservations if each.tokens), reservations[-1]),)
                workers.update(reservation.worker for reservation in reservations if reservation.held)
        return {self._loads[worker] for worker in workers if worker in self._loads}
