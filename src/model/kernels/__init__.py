"""Faster or smaller ways to compute parts of a model."""
