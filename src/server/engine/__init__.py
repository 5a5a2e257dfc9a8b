"""Sampling whose result depends on the request alone."""
