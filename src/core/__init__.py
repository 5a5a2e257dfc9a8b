"""The records and small mechanisms that every other layer shares. No torch."""
