"""The thin layer that each framework needs on a device."""
