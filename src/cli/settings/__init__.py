"""From flags, variables and TOML files to a run's config."""
