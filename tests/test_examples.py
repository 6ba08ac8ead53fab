import subprocess
import sys

import pytest
from helpers import ROOT, eventually, free_address, kvratchet


def start(example, *arguments):
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_the_same_serving_loops_run_live_and_simulated():
    with start("serving_loops.py") as process:
        assert process.communicate(timeout=60)[0] == "20 answers, the last b'HELLO 19'\n" * 2
    assert process.returncode == 0


@pytest.mark.slow
@pytest.mark.timeout(600)  # the first run downloads the model
def test_a_real_model_decodes_from_the_kv_that_another_process_computed():
    with start("generate.py") as process:
        answers = process.communicate()[0].splitlines()
    assert process.returncode == 0 and len(answers) == 2 and "Paris" in answers[0]
    assert all("the same as from one process" in answer for answer in answers)


@pytest.mark.slow
def test_hypothesis_catches_the_early_free_and_shrinks_it_to_one_request_and_a_fault_or_two():
    command = [sys.executable, ROOT / "examples/catch_early_free.py"]
    buggy = subprocess.run(command, capture_output=True, text=True, check=False)
    assert buggy.returncode == 1 and "not releasable, but blocks [7] were freed" in buggy.stderr
    assert buggy.stderr.count("Arrival(") == 1 and buggy.stderr.count("nodes=") in (1, 2)
    assert subprocess.check_output([*command, "--fixed"], text=True) == "no violation\n"


@pytest.mark.parametrize("victim", ["boss", "runner"])
def test_the_job_runner_carries_on_from_its_log_after_a_kill(victim, tmp_path):
    quick, flaky, go = tmp_path / "quick", tmp_path / "flaky", tmp_path / "go"
    commands = [
        f"sh -c 'echo ran >> {quick}'",
        # Fails once; after that it waits for the test, so the kill comes in the middle of the second try.
        f"sh -c 'echo ran >> {flaky}; test $(wc -l < {flaky}) -gt 1 || exit 1;"
        f" until test -e {go}; do sleep 0.05; done'",
        "false",
    ]
    boss_address, runner_address = free_address(), free_address()
    arguments = {
        "runner": ["runner", runner_address, tmp_path / "runner.db"],
        "boss": ["boss", boss_address, tmp_path / "boss.db", runner_address, *commands],
    }
    processes = {name: start("job_runner.py", *arguments[name]) for name in arguments}
    try:
        eventually(lambda: flaky.exists() and flaky.read_text().count("ran") == 2, timeout=30)
        processes[victim].kill()
        processes[victim].wait()
        go.touch()
        processes[victim] = start("job_runner.py", *arguments[victim])
        assert processes["boss"].communicate(timeout=60)[0].splitlines() == [
            "job-0: done (tries: 1)",
            "job-1: done (tries: 2)",
            "job-2: out_of_tries: exit status 1 on try 4 (tries: 4)",
        ]
    finally:
        go.touch()
        for process in processes.values():
            process.kill()
            process.wait()
    assert quick.read_text() == "ran\n"
    assert flaky.read_text().count("ran") == (3 if victim == "runner" else 2)
    logs = [tmp_path / "boss.db", tmp_path / "runner.db"]
    replayed = kvratchet("replay", *logs, "job_runner:JOB", "job_runner:RUN", cwd=ROOT / "examples")
    assert (replayed.returncode, replayed.stderr) == (0, "") and "2 done, 1 failed" in replayed.stdout
