"""Bugs that are planted in examples/async_engine.py are found by its test, and shrunk."""

import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

BUGS = {
    "a free on Failed": (
        "await room.wait_releasable_async()",
        "await asyncio.gather(room.wait_async(), return_exceptions=True)",
        "is FAILED and not releasable, but blocks",
    ),
    "a read before Success": (
        "await room.wait_async()\n            prompt, stream = memory[blocks].tobytes()[: job.prompt_tokens], ",
        "await asyncio.sleep(0.1)\n            early = memory[blocks].tobytes()[: job.prompt_tokens]\n"
        "            await room.wait_async()\n            prompt, stream = early, ",
        "the output is wrong",
    ),
    "a lost cancellation": ("tasks.pop(job).cancel()", "tasks.pop(job)", "were allocated and never freed"),
    "a retry after output": ("if output:\n", "if not request.failure:\n", "the output is wrong"),
    "a task that dies silently": ("free.extend(blocks)", "free.extend(blocks[0])", "TypeError.* nothing awaited it"),
    "a deadlock": (
        "blocks = await allocator.allocate_async(count + blocks_for(job.output_tokens), timeout=None)\n        try:\n",
        "blocks = await allocator.allocate_async(count, timeout=None)\n        try:\n            await"
        " asyncio.sleep(0.1)\n"
        "            blocks = blocks + await allocator.allocate_async(blocks_for(job.output_tokens), timeout=None)\n",
        "hang at .* with no fault to blame",
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One folder for all runs, in which Hypothesis caches the constants that it reads from the library's source."""
    folder = tmp_path_factory.mktemp("engine")
    shutil.copy(ROOT / "examples/test_async_engine.py", folder)
    (folder / "conftest.py").write_text("import gc\ngc.set_threshold(50_000)")
    return folder


def run_test_on(engine, folder):
    (folder / "async_engine.py").write_text(engine)
    # Without -B, a run could load the bytecode of the engine before it.
    command = [sys.executable, "-B", "-m", "pytest", "-q", "--assert=plain", "-p", "no:anyio", "-p", "no:xdist"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_and_shrunk_to_two_requests_and_two_faults(bug, folder):
    engine, (right, wrong, symptom) = (ROOT / "examples/async_engine.py").read_text(), BUGS[bug]
    assert engine.count(right) == 1
    report = run_test_on(engine.replace(right, wrong), folder).stdout
    assert re.search(symptom, report), report
    case = "".join(line for line in report.splitlines() if line.startswith("E ")).partition("requests=")[2]
    faults = case.count("nodes=") + len(re.findall(r"\b(?:drop|duplicate|delay)=0\.0*[1-9]", case))
    print(f"{bug}: {case.count('Arrival(')} requests, {faults} faults")
    assert 1 <= case.count("Arrival(") <= 2 and faults <= 2, case


@pytest.mark.slow
def test_the_engine_passes_as_it_is(folder):
    assert run_test_on((ROOT / "examples/async_engine.py").read_text(), folder).returncode == 0
