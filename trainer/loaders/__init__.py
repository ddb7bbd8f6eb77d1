"""Reads a script's own DataLoader so that each row comes once an epoch, through faults and resizes."""
