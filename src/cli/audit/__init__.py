"""`rl buffer audit`: the problems that deserve a look."""
