"""Prints diagrams.md from the machines' tables: `python docs/diagrams.py > docs/diagrams.md`."""

from kvratchet.runtime.services import BUILT_IN

print("# The machines' diagrams\n")
print("Generated from their tables. [Architecture](architecture.md#the-machines) says what each is for.")
print("Edges that change only data are left out, as are the built-in ways to fail from anywhere.\n")
print(" · ".join(f"[{machine.name}](#{machine.name})" for machine in BUILT_IN))
for machine in BUILT_IN:
    print(f"\n## {machine.name}\n\n```mermaid\n{machine.diagram()}\n```")
    if waits := [f"| `{s.name}` | {s.waits_for} |" for s in machine.states.values() if s.waits_for]:
        print("\n| State | Waits for |", "|---|---|", *waits, sep="\n")
