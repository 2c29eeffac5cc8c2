"""Each kind of model as its library computes it. Importing these takes seconds."""
