"""Real servers on loopback, and clients for them."""
