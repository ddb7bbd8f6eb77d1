"""Helpers that the rest of the trainer shares."""
