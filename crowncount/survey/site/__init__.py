"""Combines the tiles of a mosaic, or the overlapping photos of a flight, into one image."""
