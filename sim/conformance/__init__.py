"""The tests that every transport must pass."""

from .suite import TransportSuite

__all__ = ["TransportSuite"]
