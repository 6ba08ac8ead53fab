from argparse import Namespace

from .naming import find_machine


def run(arguments: Namespace) -> int:
    print(find_machine(arguments.machine).diagram())
    return 0
