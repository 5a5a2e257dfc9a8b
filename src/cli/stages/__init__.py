"""`[[stages]]`: a plan of runs, each of which starts from the one before it."""
