"""One step of a `Trainer`, up to its update."""
