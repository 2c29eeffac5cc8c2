"""Runs a model on the CPU with OpenVINO. Only `export` imports torch."""
