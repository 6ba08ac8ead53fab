"""Requests at the coordinator: their attempts, the load that those reserve, and where they go."""
