"""A local training step, and evaluation."""
