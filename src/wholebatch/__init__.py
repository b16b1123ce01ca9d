"""The exact whole-batch gradient on any layout of micro-batches and processes."""
