"""Records, the files they come from, and their encoding for a model."""
