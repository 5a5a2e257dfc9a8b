"""Curricula: which problems are drawn, and which groups are trained. No torch."""
