"""Lower bounds on reconstruction error from Fisher information (Liu, Wang, Chen and Lei, 2024)."""
