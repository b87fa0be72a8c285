"""Cutting orthophotos and video into images to train on."""
