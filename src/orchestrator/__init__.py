"""The loop that turns problems into batches, and batches into steps."""
