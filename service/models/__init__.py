"""Stored model versions, and the catalog of the models being served."""
