"""The flags of `outlast run`."""
