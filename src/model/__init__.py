"""A Hugging Face model, as the trainer and the server both use it."""
