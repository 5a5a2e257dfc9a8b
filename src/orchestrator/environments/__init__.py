"""Tasks: their problems, their side of the conversation and their reward."""
