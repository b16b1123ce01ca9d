"""Tuned objectives."""
