"""What the optimal defenses share (Chen, Gursoy and Lei, 2024)."""
