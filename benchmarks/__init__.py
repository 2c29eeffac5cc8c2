"""Side-by-side benchmarks. Run `python -m benchmarks.compare --help` from the repository root."""
