"""Hypothesis runs the loops of async_engine.py on random requests, under random faults.

pytest examples/test_async_engine.py
"""

import asyncio

from async_engine import answer_to, ask, decode, new_streams, prefill
from hypothesis import Phase, given, settings

from kvratchet.runtime import Coordinator
from kvratchet.sim import World
from kvratchet.sim.testing import fault_plans, workloads


@settings(deadline=None, derandomize=True, max_examples=300, phases=[Phase.generate, Phase.shrink])
@given(requests=workloads(within_s=0.5), faults=fault_plans(["router", "prefill", "decode"], within_s=0.5))
def test_a_client_gets_the_start_of_its_own_answer_and_nothing_else(requests, faults):
    streams = new_streams()

    async def clients(node):
        coordinator = Coordinator(node)

        async def client(number, request):
            await asyncio.sleep(request.time_s)
            prompt = bytes(ord("a") + (number + i) % 26 for i in range(request.prompt_tokens))
            output = await ask(coordinator, streams, f"{node.now()}-{number}", prompt, request.output_tokens)
            assert answer_to(prompt, request.output_tokens).startswith(output), "the output is wrong"

        await asyncio.gather(*(client(*each) for each in enumerate(requests)))

    with World(faults=faults, fences=False) as world:
        world.spawn("router", clients)
        world.spawn("prefill", lambda node: prefill(node, world.address("router"), world.freed))
        world.spawn("decode", lambda node: decode(node, world.address("router"), streams))
        world.run()
