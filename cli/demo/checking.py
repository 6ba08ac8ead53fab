PATIENCE_S = 30


def check(holds: object, what: str) -> None:
    if not holds:
        raise SystemExit(f"kvratchet: the demo failed: {what}")
