"""Curricula whose state is a dataset."""
