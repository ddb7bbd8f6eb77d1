"""Outlast against its peers, on one machine. `make bench` runs it, and docs/reference/benchmarks.md has the method."""
