"""Keeps the state of the last finished step through a fault in the next, with no checkpoint."""
