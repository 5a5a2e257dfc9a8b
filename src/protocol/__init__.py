"""OpenAI's API as it goes over the wire. The server and the agents' endpoint both speak it."""
