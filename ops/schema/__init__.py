"""The types that a run stores, and the limits on them."""
