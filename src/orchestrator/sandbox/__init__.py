"""Running programs that a model wrote, for the code reward and the Python tool."""
