"""What a run will need of each device's memory, and the settings that a launch chooses to suit it."""
