"""Connections between agents, and finding the coordinator."""
