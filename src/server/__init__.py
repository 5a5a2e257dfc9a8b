"""The embedded OpenAI-compatible server, and starting it or vLLM."""
