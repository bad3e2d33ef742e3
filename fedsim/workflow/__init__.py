"""Whole jobs, in their order: plan, train, attack, score and report."""
