"""Diagnostics: incidents, memory reports and drills."""
