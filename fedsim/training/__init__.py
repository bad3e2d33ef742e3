"""What a client computes in a round. Nothing here imports Flower."""
