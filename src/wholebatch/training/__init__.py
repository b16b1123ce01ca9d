"""The training loop that the commands share, and all that a run keeps."""
