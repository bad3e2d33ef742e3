"""A tagger of names, trained with LoRA and FedAvg."""
