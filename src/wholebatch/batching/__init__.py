"""Cutting shares, planning micro-batches and sampling global batches."""
