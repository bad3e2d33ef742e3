"""Measure how much private text federated BERT training leaks."""
