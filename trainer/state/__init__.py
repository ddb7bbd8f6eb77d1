"""The training state: what it consists of, and how it is captured and loaded."""
