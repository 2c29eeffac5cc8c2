"""The vocabulary: jobs, records, settings, messages and errors."""
