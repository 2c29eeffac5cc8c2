"""Decisions about batches, sizes and blame. No I/O and no clock."""
