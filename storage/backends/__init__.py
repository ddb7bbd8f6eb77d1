"""The `Store` interface, and its implementations for folders and S3."""
