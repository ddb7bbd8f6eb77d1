"""Collectives, gradient sums, and the strategies that use them."""
