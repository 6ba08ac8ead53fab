"""The invariants that a world checks."""
