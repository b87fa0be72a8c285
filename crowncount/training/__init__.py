"""Datasets, networks, training and evaluation."""
