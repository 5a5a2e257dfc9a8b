"""Saving and restoring all of a run's state in one step."""
