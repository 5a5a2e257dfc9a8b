"""What a run would do, found by its own parts, without training and without touching its folder."""
