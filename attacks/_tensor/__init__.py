"""The tensor attack on two-layer networks (Wang, Lee and Lei, 2023)."""
