"""What a launch continues from, and what has changed since."""
