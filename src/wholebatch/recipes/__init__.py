"""The training commands: one loop, and a recipe of data, model and objective for each task."""
