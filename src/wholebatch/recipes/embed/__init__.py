"""`wholebatch embed`."""
