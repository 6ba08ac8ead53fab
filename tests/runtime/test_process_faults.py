"""Real processes are killed, frozen, restarted and cut off in the middle of a transfer.

The two hosts' link is slowed, so that the fault always finds the transfer under way. A bystander shares the
survivor's host.
"""

import signal
import time
from contextlib import ExitStack

import pytest
from helpers import eventually
from remote import Remote, two_hosts

BLOCKS, BLOCK_BYTES = 256, 2**18
SUSPECT_S, SLACK_S = 1.5, 5
START = f"""
from kvratchet.transports.tcp import link, wire
wire.SILENCE_S, link.IDLE_S = 2, 0.5
timeouts = Timeouts(heartbeat=0.1, suspect={SUSPECT_S}, retire=2, resend=0.1)
node = Node(name, listen=listen, secret="s", timeouts=timeouts)
memory = np.full(({BLOCKS}, {BLOCK_BYTES}), 1, np.uint8)
kv = node.register("kv", memory)

def open_room(sends, id, blocks, source):
    memory[blocks] = 7 if sends else 0
    if not sends:
        return node.receiver(id, kv, blocks, source=source)
    (room := node.sender(id, kv)).send(blocks)
    return room
"""


class Engine(Remote):
    def __init__(self, host, name, listen):
        super().__init__(host.prefix)
        self.address = self(f"name, listen = {name!r}, {listen!r}", START, "node.address")

    def opens(self, room, sends, id, blocks, other):
        self(f"{room} = open_room({sends}, {id!r}, {blocks}, {other.address!r})", "None")


def transfer_succeeds(id, engine, sends, other):
    engine.opens("small", sends, id, [BLOCKS - 1], other)
    other.opens("small", not sends, id, [BLOCKS - 1], engine)
    return all(side("with small: small.wait(20)", "bool((memory[-1] == 7).all())") for side in (engine, other))


@pytest.mark.parametrize("survivor_sends", [False, True], ids=["prefill is hit", "decode is hit"])
@pytest.mark.parametrize(
    "fault", ["restart", *(pytest.param(each, marks=pytest.mark.slow) for each in ("kill", "freeze", "cut"))]
)
def test_a_fault_in_mid_transfer(fault, survivor_sends):
    with two_hosts() as (here, there), ExitStack() as stack:
        for host in (here, there):
            host.run("tc qdisc add dev v0 root tbf rate 40mbit burst 64kb latency 50ms")
        survivor = stack.enter_context(Engine(here, "survivor", "tcp://10.9.0.1:7000"))
        bystander = stack.enter_context(Engine(here, "bystander", "tcp://10.9.0.1:7001"))
        victim = stack.enter_context(Engine(there, "victim", "tcp://10.9.0.2:7000"))
        threads, descriptors, resident = survivor("resources()")

        receiver = victim if survivor_sends else survivor
        survivor.opens("big", survivor_sends, "big", range(BLOCKS - 1), victim)
        victim.opens("big", not survivor_sends, "big", range(BLOCKS - 1), survivor)
        eventually(lambda: receiver("int(memory[0, -1])"))
        if fault == "cut":
            there.run("tc qdisc replace dev v0 root pfifo limit 0")
            here.run("tc qdisc replace dev v0 root pfifo limit 0")
        else:
            victim.process.send_signal(signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)
        if fault == "restart":
            victim.process.wait()
            victim = stack.enter_context(Engine(there, "victim", victim.address))

        assert transfer_succeeds("meanwhile", survivor, survivor_sends, bystander)
        broken = {"write_failed"} if survivor_sends and fault in ("kill", "restart") else {"peer_silent", "peer_gone"}
        ending = f"big.wait_releasable({SUSPECT_S + SLACK_S})", "big.close()", "memory[:] = 1", "big.failure.code"
        assert survivor(*ending) in broken

        if fault == "freeze":
            victim.process.send_signal(signal.SIGCONT)
        if fault == "cut":
            assert victim(*ending) == "peer_silent"
            for host in (here, there):
                host.run("tc qdisc delete dev v0 root")
        if fault != "kill":
            eventually(lambda: victim("'big' not in globals() or big.releasable"))
            assert transfer_succeeds("healed", survivor, survivor_sends, victim)
        time.sleep(0.3)
        assert survivor("bool((memory[:-1] == 1).all())"), "a released block was written"

        def is_back_at_baseline():
            now = survivor("resources()")
            return now[0] <= threads and now[1] <= descriptors and now[2] < resident + 8 * 2**20

        eventually(is_back_at_baseline, timeout=20)
