"""Rooms and pools, as users hold them, and what joins them to the machines and the transport."""
