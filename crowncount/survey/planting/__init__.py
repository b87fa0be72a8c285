"""Planting patterns and their gaps, the positions at which a tree is missing."""
