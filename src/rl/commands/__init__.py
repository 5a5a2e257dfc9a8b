"""One module for each subcommand of `rl`. None imports anything heavy until it runs."""
