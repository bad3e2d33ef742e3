"""Captures and truth from training that fedsim does not run."""
