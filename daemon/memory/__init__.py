"""Keeps the ranks' state in the agent's memory through a restart, with a copy on another node."""
