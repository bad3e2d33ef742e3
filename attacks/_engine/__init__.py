"""What the attacks share: reading an update, and matching a guess to it."""
