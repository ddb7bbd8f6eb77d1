"""Taking snapshots, restoring checkpoints, and sending state between ranks."""
