"""Benchmarks of count accuracy, in which published labels replace the user who checks patches."""
