"""Functions and tables that `rl.train` is given in place of files."""
