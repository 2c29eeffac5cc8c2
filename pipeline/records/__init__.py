"""What a record is: its encoding, key and fingerprint, and the chunks that it travels in."""
