"""Editing a survey's review, sampling patches to check, and estimating the true count from them."""
