"""From a batch to forward passes."""
