"""The records and small protocols that every other package shares. No torch."""
