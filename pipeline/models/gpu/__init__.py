"""Runs a model on a GPU."""
