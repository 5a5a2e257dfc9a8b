"""Saving, finding, verifying and pruning checkpoints."""
