"""The order of the data, and loading it."""
