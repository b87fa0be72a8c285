"""Builds augmented training batches from labelled images."""
