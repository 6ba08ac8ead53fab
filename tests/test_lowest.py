import pytest
from lowest import lowest_requirements

PROJECT = """
[project]
dependencies = ["numpy>=1.26,<3", "uvloop>=0.19; os_name == 'posix'"]
[project.optional-dependencies]
postgres = ["psycopg[binary]>=3.3"]
torch = ["torch>=2.3"]
dev = ["ruff"]
"""


def test_dependencies_and_extras_get_their_lower_bounds_and_tools_their_constraints():
    assert lowest_requirements(PROJECT, "numpy==2.4.6\npytest==9.2.0\nruff==0.17.8\ntorch==2.13.0") == [
        "numpy==1.26",
        "psycopg[binary]==3.3",
        "pytest==9.2.0",
        "torch==2.13.0",
        "uvloop==0.19; os_name == 'posix'",
    ]


def test_a_dependency_without_a_lower_bound_is_refused():
    with pytest.raises(ValueError, match="numpy must begin with a lower bound"):
        lowest_requirements(PROJECT.replace(">=1.26,<3", ""), "")
