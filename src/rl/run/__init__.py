"""A training run: its folder, where it starts from, and the wiring of its parts."""
