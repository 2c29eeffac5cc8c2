"""The built-in jobs on images."""
