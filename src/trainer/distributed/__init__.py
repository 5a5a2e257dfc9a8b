"""One trainer on several processes."""
