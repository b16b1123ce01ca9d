"""Exact rewrites of model code."""
