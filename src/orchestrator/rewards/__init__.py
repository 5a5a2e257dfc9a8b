"""The graders of the `qa` environment."""
