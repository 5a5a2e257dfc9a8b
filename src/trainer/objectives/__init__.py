"""The loss of each algorithm."""
