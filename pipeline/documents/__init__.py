"""Turns a file into the text that a reader would read. Libraries do the extraction."""
