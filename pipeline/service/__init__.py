"""The daemon, and what systemd and Prometheus need from it."""
