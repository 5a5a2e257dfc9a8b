"""Talking to servers through the OpenAI client."""
