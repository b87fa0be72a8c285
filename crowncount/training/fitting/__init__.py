"""Runs training: the loop, validation, threshold selection and export."""
