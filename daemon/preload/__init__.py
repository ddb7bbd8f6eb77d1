"""Learns what the first ranks import, and imports it ahead of the later ones where that is safe."""
