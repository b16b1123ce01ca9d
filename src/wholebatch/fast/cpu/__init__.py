"""Rewrites that serve only CPUs."""
