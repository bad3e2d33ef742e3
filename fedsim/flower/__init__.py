"""The plumbing between fedsim and Flower's messages."""
