"""The `Store` interface, and its implementations for folders and for the three clouds' object stores."""
