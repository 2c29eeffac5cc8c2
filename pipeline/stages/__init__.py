"""The code that runs inside workers."""
