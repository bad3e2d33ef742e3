"""What a client computes and remembers. Nothing here imports Flower."""
