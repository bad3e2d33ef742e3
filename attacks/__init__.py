"""Reconstruction attacks. Each module here is found by its name."""
