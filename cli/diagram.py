"""`kvratchet diagram`: prints a machine as Mermaid."""

from argparse import Namespace

from .lookup import find_machine


def run(arguments: Namespace) -> int:
    print(find_machine(arguments.machine).diagram())
    return 0
