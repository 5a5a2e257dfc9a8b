"""Reading what runs wrote, comparing them, and the page that `rl report` makes of it."""
