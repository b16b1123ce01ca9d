"""`wholebatch prefer` and `wholebatch score`."""
