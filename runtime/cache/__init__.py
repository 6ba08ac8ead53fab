"""The tiered cache: its leader, its ranks and its leases."""
