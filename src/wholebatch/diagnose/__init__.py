"""Finding out why a step is wrong or slow."""
