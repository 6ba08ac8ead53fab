import gc
from unittest.mock import patch

import fake_gpu
import pytest
from driving import run
from stepped import Engine


@pytest.fixture
def start(tmp_path):
    """Return a function that starts an engine. After the test, check that no block is held or reported twice."""
    engines = []

    def start(name, role=None, **options):
        role = role or {"p": "kv_producer", "d": "kv_consumer"}.get(name, "kv_both")
        engines.append(Engine(tmp_path, name, role, **options))
        return engines[-1]

    # Each engine would collect all garbage several times as it starts, which takes longer than the test.
    with fake_gpu.installed(), patch.multiple(gc, collect=lambda *_: 0, freeze=lambda: None):
        yield start
        try:
            run(*engines, until=lambda: not any(engine.is_busy for engine in engines))
            assert not any(engine.used_blocks for engine in engines)
            assert all(set(engine.reports.values()) <= {1} for engine in engines if engine.is_alone)
        finally:
            for engine in engines:
                engine.close()
