"""Fault injection under load, on this machine: `python -m loadtest.faults --help`."""
