"""Training on several processes. Rank 0 runs the loop, and the others repeat its calls to the trainer."""
