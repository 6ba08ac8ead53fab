"""Barriers, and the groups of ranks that start at one."""
