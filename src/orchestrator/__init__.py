"""The loop, and all that it needs to turn problems into batches."""
