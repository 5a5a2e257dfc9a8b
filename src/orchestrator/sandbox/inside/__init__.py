"""What runs inside the sandbox. It has the standard library, and nothing else of rl."""
