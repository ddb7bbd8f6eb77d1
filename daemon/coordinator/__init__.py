"""What one agent does for the whole job while it holds the term."""
