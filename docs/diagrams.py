"""Prints the page of state diagrams. Run `python docs/diagrams.py > docs/reference/diagrams.md`."""

import textwrap

from kvratchet.runtime.services import BUILT_IN

print("# State diagrams\n")
print("These diagrams are generated from the tables of the built-in machines.")
print("[Architecture](../architecture.md#the-machines) says what each machine is for.")
print("The diagrams leave out edges that change only data, and the built-in ways to fail from any state.\n")
print(textwrap.fill(" · ".join(f"[{machine.name}](#{machine.name})" for machine in BUILT_IN), 120))
for machine in BUILT_IN:
    print(f"\n## {machine.name}\n\n```mermaid\n{machine.diagram()}\n```")
    if waits := [f"| `{s.name}` | {s.waits_for} |" for s in machine.states.values() if s.waits_for]:
        print("\n| State | Waits for |", "|---|---|", *waits, sep="\n")
