"""Moves the feeds' chunks through the stages."""
