"""Surveys as tables, maps and pictures."""
