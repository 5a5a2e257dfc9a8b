"""From files, variables and flags to one validated config."""
