"""Where workers run: local processes, or Ray."""
