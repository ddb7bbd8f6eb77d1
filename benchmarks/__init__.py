"""Outlast against its peers, on one machine. docs/reference/benchmarks.md has the commands and methods."""
