"""Batches from examples that already exist, for SFT and ILQL."""
