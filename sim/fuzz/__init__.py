"""Random clusters under random faults. A seed decides everything, so a seed is a bug report."""
