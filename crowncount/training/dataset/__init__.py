"""Reads labelled imagery in several label formats, and prepares it for training."""

from crowncount.training.dataset.loading import load
from crowncount.training.dataset.samples import Dataset, Sample

__all__ = ["Dataset", "Sample", "load"]
