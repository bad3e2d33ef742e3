"""Federated instruction tuning with LoRA."""
