"""The code that runs inside workers: a file for each stage."""
