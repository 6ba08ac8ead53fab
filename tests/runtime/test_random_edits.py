"""No entity reads differently after random edits of its machine, with kills between them."""

import multiprocessing
import random
from copy import deepcopy

import changing_machine
import pytest

from kvratchet.events import read_log

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["kvratchet.runtime", "kvratchet.runtime.core.local_driver"])


def in_process(*arguments):
    ours, theirs = PROCESSES.Pipe()
    (process := PROCESSES.Process(target=changing_machine.run, args=(*arguments, theirs))).start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def edit(rng, code, number):
    """Make one random edit. Return the upgrade that it needs, if any."""
    extra = list(code.defaults)[1:]
    match rng.choice(
        ["tax", "apply", "guard", "defaults", "edge", "add", "add", "defaults", "remove", "rename", "retire"]
    ):
        case "tax":
            code.tax = rng.randrange(30)
        case "apply":
            code.doubles = not code.doubles
        case "guard":
            code.min_payment = rng.randrange(10)
        case "defaults":
            code.default_price, code.defaults = rng.randrange(9), {name: rng.randrange(9) for name in code.defaults}
        case "edge":
            code.can_cancel = not code.can_cancel
        case "add":
            code.defaults[f"field_{number}"] = rng.randrange(9)
        case "remove" if extra:
            del code.defaults[rng.choice(extra)]
        case "rename" if extra:
            code.defaults = changing_machine.renamed(old := rng.choice(extra), f"field_{number}", code.defaults)
            return "field", old, f"field_{number}"
        case "retire":
            old, code.waiting_state = code.waiting_state, f"waiting_{number}"
            return "state", old, code.waiting_state
    return None


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))])
def test_no_entity_reads_differently_after_random_edits_and_kills(tmp_path, seed):
    rng, code, known = random.Random(seed), changing_machine.Code(), {}
    for number in range(1, 16):
        before, upgrade = deepcopy(code), edit(rng, code, number)
        if upgrade is not None:
            kind, old, new = upgrade
            if any(kind == "field" or entity["state"] == old for entity in known.values()):
                assert "Upgrade(" in in_process(code, tmp_path / "shop.db", 0, 0, False)
            code.upgrades.append(upgrade)
            for key, entity in known.items():
                known[key] = changing_machine.renamed(old, new, entity) | (
                    {"state": new} if entity["state"] == old else {}
                )
        result = in_process(code, tmp_path / "shop.db", rng.random(), rng.choice([0, 20, 200]), rng.random() < 0.6)
        assert not isinstance(result, str), result
        found, left = result
        added = {} if upgrade else {name: value for name, value in code.defaults.items() if name not in before.defaults}
        removed = before.defaults.keys() - code.defaults.keys()
        assert found == {key: {n: v for n, v in e.items() if n not in removed} | added for key, e in known.items()}
        known = left
    assert next(read_log(tmp_path / "shop.db")).seq > 1 and known
