"""Tuned objectives."""

from wholebatch.losses.causal_lm import causal_lm
from wholebatch.losses.info_nce import info_nce

__all__ = ["causal_lm", "info_nce"]
