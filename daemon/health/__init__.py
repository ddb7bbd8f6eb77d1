"""Detecting a node's faults, and reporting its health."""
