"""Protects the training loop of a framework. None is imported until the script has imported it."""
