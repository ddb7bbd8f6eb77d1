"""Logs, the progress bar, Prometheus metrics and health routes."""
