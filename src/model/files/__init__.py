"""A model's folder: where it comes from, and how its tensors and other files are stored."""
