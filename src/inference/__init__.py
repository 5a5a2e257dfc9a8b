"""The embedded OpenAI-compatible server and its engine."""
