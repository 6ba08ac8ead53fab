"""Routers in other processes: as the coordinator sees one, and as it sees its own requests and calls."""
