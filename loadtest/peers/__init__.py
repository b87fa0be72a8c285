"""Competing servers for the benchmark. They run in a separate environment, and do not import crowncount."""
