"""A run's metadata: the journal, heartbeats, requests, events and history."""
