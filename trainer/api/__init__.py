"""`Trainer` and `Guard`, which are loops over a `Session`."""
