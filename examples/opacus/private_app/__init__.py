"""A sentiment classifier, trained with DP-SGD and FedAvg."""
