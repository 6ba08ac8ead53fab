"""Traces: when requests arrive and what they ask for, from any file that says so."""
