"""A user's own agent as the player of an episode: running it, and answering and recording its calls."""
