"""The timeout and the check that the parts of the demo share."""

TIMEOUT_S = 30


def check(condition: object, problem: str) -> None:
    """Exit with a message that describes the problem, unless the condition holds."""
    if not condition:
        raise SystemExit(f"kvratchet: the demo failed: {problem}")
