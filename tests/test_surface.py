"""What a release has made public stays. CONTRIBUTING.md says how `surface.txt` may change."""

import re

import pytest
from helpers import ROOT
from manual import PAGES
from surface import surface

LISTED = (ROOT / "tests/surface.txt").read_text().splitlines()


def test_nothing_has_left_or_changed_and_nothing_is_public_by_accident():
    found = surface()
    assert [line for line in LISTED if line not in found] == [], "programs that use these would break"
    assert [line for line in found if line not in LISTED] == [], "make these private, or list them for good"


@pytest.mark.parametrize(
    "kind", [r"(?:runtime|fsm|events|transports|sim|returned)[. ][A-Za-z]", "scenario ", "kv_", "metric "]
)
def test_the_manual_names_all_of_it(kind):
    manual = set(re.findall(r"\w+", "".join(page.read_text() for page in PAGES)))
    lines = [re.sub(r"=[^,)]*|( unpacks as| options)?: .*", "", line) for line in LISTED if re.match(kind, line)]
    names = {
        name for line in lines for name in re.findall(r"\w+", re.sub(r"^returned \w+|^metric kvratchet_", "", line))
    }
    missing = {name for name in names if not {re.sub("_async$", "", name), f"{name}_total"} & manual}
    assert lines and " ".join(sorted(name for name in missing if not name.startswith("__"))) == ""
