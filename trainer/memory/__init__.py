"""Snapshots in the agent's memory, for a state whose shards no other rank could salvage."""
