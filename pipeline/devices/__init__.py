"""Finding devices, and the thin layer that each framework needs on them."""
