"""Comparing reconstructions with the truth."""
