"""Imagery in, trees out."""
