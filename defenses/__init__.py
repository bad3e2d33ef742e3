"""Client-side defenses. Each module here is found by its name."""
