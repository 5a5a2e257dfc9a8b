"""Playing one problem against a model, and scoring the result."""
