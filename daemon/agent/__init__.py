"""A node's main loop."""
