"""Comparing two surveys of one site: aligning them, matching their trees, and classifying the changes."""
