"""Errors, settings, the config, the log and the summary."""
