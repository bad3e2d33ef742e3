"""A sentiment classifier, trained with FedAvg."""
