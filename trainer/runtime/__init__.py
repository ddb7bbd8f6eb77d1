"""A rank's set-up, and its link to whatever makes its plans."""
