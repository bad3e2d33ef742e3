"""Flower apps that wire clients, defenses, strategies and attacks together."""
