"""The layers of a forward pass whose bits do not depend on the batch, and the caches that they read."""
