"""Turns scored rollouts into weight updates."""
