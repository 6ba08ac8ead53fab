"""Nodes in processes of their own, and network namespaces in which to run them."""

import ast
import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

SERVE = """
import gc, os, sys, threading, time, numpy as np
from kvratchet.runtime import *

def resources():
    gc.collect()
    pages = int(open("/proc/self/statm").read().split()[1])
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), pages * os.sysconf("SC_PAGESIZE")

for line in sys.stdin:
    statements, _, result = eval(line).rpartition("\\n")
    exec(statements)
    print(repr(eval(result)), flush=True)
"""


class Remote:
    """A Python process that runs the lines that a test gives it. `prefix` is a command to start it under."""

    def __init__(self, prefix=()):
        command = [*prefix, sys.executable, "-c", SERVE]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, *lines):
        """Run the lines in the process, and return the value of the last one."""
        print(repr("\n".join(lines)), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, f"the process ended on {lines}"
        return ast.literal_eval(answer)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


class Host:
    """A network namespace that lasts as long as the process `holder`."""

    def __init__(self, holder):
        self.pid = holder.process.pid
        holder("None")  # Once the process answers, it has entered its namespace.
        self.prefix = ["nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials"]
        mount = 'mount -t sysfs sysfs /sys && exec "$@"'
        self.prefix_with_sysfs = [*self.prefix, "unshare", "--mount", "sh", "-c", mount, "sh"]
        """For a program that looks for this host's interfaces in /sys."""

    def run(self, *commands):
        for command in commands:
            subprocess.run([*self.prefix, *command.split()], check=True, env={"PATH": f"{os.defpath}:/usr/sbin:/sbin"})

    def cut_off(self):
        """Unplug the host from its switch. Packets then vanish, without an error on either side."""
        self.switch.run(f"ip link set port{self.pid} nomaster")

    def reconnect(self):
        self.switch.run(f"ip link set port{self.pid} master hub")


@contextmanager
def _namespace(within=None):
    unshare = ["unshare", "--map-root-user", "--net"]
    probe = f"PATH=$PATH:/usr/sbin:/sbin {' '.join(unshare)} ip link add type veth"
    if not within and subprocess.run(probe, shell=True, capture_output=True, check=False).returncode:
        pytest.skip("it takes iproute2, and leave to make network namespaces")
    with Remote([*within.prefix, "unshare", "--net"] if within else unshare) as holder:
        (host := Host(holder)).run("ip link set lo up")
        yield host


@contextmanager
def two_hosts():
    """Yield two hosts that can reach only each other.

    They share one link, `v0`, with the addresses 10.9.0.1 and 10.9.0.2, and fd09::1 and fd09::2.
    """
    with _namespace() as first, _namespace(first) as second:
        first.run(f"ip link add v0 type veth peer name v0 netns {second.pid}")
        for number, host in enumerate((first, second), 1):
            host.run(f"ip address add 10.9.0.{number}/24 dev v0", f"ip address add fd09::{number}/64 dev v0 nodad")
            host.run("ip link set v0 up")
        yield first, second


@contextmanager
def hosts_on_a_switch(*names):
    """Yield hosts by name that can reach only each other. Each has an `ip`, from 10.9.0.1 on."""
    with ExitStack() as stack:
        switch = stack.enter_context(_namespace())
        switch.run("ip link add hub type bridge", "ip link set hub up")
        hosts = {name: stack.enter_context(_namespace(switch)) for name in names}
        for number, host in enumerate(hosts.values(), 1):
            host.switch, host.ip, port = switch, f"10.9.0.{number}", f"port{host.pid}"
            switch.run(
                f"ip link add {port} type veth peer name v0 netns {host.pid}", f"ip link set {port} master hub up"
            )
            host.run(f"ip address add {host.ip}/24 dev v0", "ip link set v0 up")
        yield hosts


def doctors(hosts, *flags, sender=(), receiver=(), **variables):
    """Run `kvratchet doctor` between `two_hosts`. Return the exit status and the finding of each side."""
    env, command = os.environ | {"KVRATCHET_SECRET": "of this test"} | variables, ["-m", "kvratchet.cli", "doctor"]
    sides = (
        ["--listen", "tcp://10.9.0.1:7100", *sender],
        ["--listen", "tcp://10.9.0.2:0", "--source", "tcp://10.9.0.1:7100", *receiver],
    )
    with ExitStack() as stack:
        processes = []
        for host, own in zip(hosts, sides, strict=True):
            arguments = [*host.prefix_with_sysfs, sys.executable, *command, *flags, "--json", "--mib", "8", *own]
            processes.append(stack.enter_context(subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE)))
            stack.callback(processes[-1].kill)
        findings = [json.loads(process.communicate(timeout=90)[0])["transports"].popitem()[1] for process in processes]
    return [process.returncode for process in processes], *findings
