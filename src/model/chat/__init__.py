"""A model's chat format: how a conversation is written for it, and how its turns are read."""
