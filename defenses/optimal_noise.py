"""Optimal gradient noise (Chen, Gursoy and Lei, 2024)."""

from defenses._optimal.noise import ShapedNoise


class OptimalNoise(ShapedNoise):
    """Puts noise where it hides the most for the least cost to training. It gives no epsilon."""
