"""A user's loops, unchanged, under whatever Hypothesis picks."""

import runpy

from helpers import ROOT
from hypothesis import given

from kvratchet.runtime import Coordinator, RequestError
from kvratchet.sim import Crash, Partition, Pause, SlowWrites, World
from kvratchet.sim.testing import fault_plans, workloads

LOOPS = runpy.run_path(str(ROOT / "examples/serving_loops.py"))


@given(workloads(), fault_plans(["p", "d"], kinds=[Crash, Partition, Pause, SlowWrites], within_s=2))
def test_the_example_loops_never_give_a_wrong_answer(requests, faults):
    outcomes = []

    def client(node):
        coordinator, asked = Coordinator(node), {}
        for number, request in enumerate(requests):
            node.sleep(max(0, request.time_s - node.now()))
            prompt = b"prompt %d" % number
            asked[prompt] = coordinator.submit(number, prompt_tokens=1, output_tokens=1, payload=prompt)
        for prompt, request in asked.items():
            try:
                outcomes.append(request.wait() == prompt.upper())
            except RequestError:
                outcomes.append(bool(faults.faults or faults.drop or faults.delay))

    with World(faults=faults) as world:
        world.spawn("router", client)
        world.spawn("p", lambda node: LOOPS["prefill"](node, world.address("router")))
        world.spawn("d", lambda node: LOOPS["decode"](node, world.address("router")))
        world.run()
    assert outcomes == [True] * len(requests)
