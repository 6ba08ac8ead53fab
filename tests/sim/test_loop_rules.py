"""Mistakes in a simulated test that the world refuses."""

import subprocess
import threading
import time
from contextlib import suppress

import pytest

from kvratchet.sim import World


def test_a_real_sleep_is_refused_in_a_loop_and_nowhere_else():
    real_sleep = time.sleep
    with pytest.raises(RuntimeError, match=r"loop of n called time\.sleep\(\).*node\.sleep"), World() as world:
        world.spawn("n", lambda node: (node.sleep(2), time.sleep(0)))
        world.run(1)
        time.sleep(0)
        world.run()
    assert world.now() == 2 and time.sleep is real_sleep


def test_a_thread_that_uses_a_running_world_fails_the_test_even_if_it_hides_the_error():
    def use(node):
        with suppress(RuntimeError):
            node.now()

    def loop(node):
        (thread := threading.Thread(target=use, args=[node])).start()
        thread.join()

    with pytest.raises(RuntimeError, match="another thread used a simulated node"), World() as world:
        world.spawn("n", loop)
        world.run()


def test_a_loop_may_wait_for_a_subprocess():
    with World() as world:
        world.spawn("n", lambda node: subprocess.run(["sleep", "0.05"], timeout=5, check=True))
        world.run()


@pytest.mark.parametrize(
    ("module", "file"),
    [
        ("kvratchet.events.log.sqlite_connection", "/src/events/sqlite_connection.py"),
        ("retry", "/site-packages/retry.py"),
    ],
)
def test_kvratchet_and_installed_packages_may_sleep_in_a_loop(module, file):
    code = compile("import time; time.sleep(0)", file, "exec")
    with World() as world:
        world.spawn("n", lambda node: exec(code, {"__name__": module}))
        world.run()
