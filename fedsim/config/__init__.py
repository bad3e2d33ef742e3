"""The run's settings: their schema, and reading them from files and flags."""
