"""For models without absolute positions: order from which token follows which."""
