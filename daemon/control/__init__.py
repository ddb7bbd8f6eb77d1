"""The decisions and commits that the coordinator shares with a script under plain `python`."""
