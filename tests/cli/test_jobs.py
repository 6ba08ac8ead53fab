"""How many processes `--jobs` starts."""

import os
from argparse import Namespace

import pytest

from kvratchet.cli.planning import make_executor


@pytest.mark.parametrize(("jobs", "processes"), [(None, 3), (2, 2), (100, 3)])
def test_jobs_are_limited_to_the_cores_on_a_system_without_affinity(monkeypatch, jobs, processes):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    with make_executor(Namespace(executor=None, jobs=jobs)) as executor:
        assert executor._max_workers == processes
