"""The `Session`, through which any training loop gets recovery."""
