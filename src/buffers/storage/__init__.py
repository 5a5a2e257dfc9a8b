"""A buffer's state as a dataset."""
