"""Tuned objectives."""

from wholebatch.losses.causal_lm import causal_lm
from wholebatch.losses.dpo import dpo
from wholebatch.losses.grpo import grpo
from wholebatch.losses.image_text import clip, siglip
from wholebatch.losses.info_nce import info_nce
from wholebatch.losses.kto import kto
from wholebatch.losses.preference import preference
from wholebatch.losses.reward import reward
from wholebatch.losses.token_loss import logprobs, token_loss

__all__ = [
    "causal_lm",
    "clip",
    "dpo",
    "grpo",
    "info_nce",
    "kto",
    "logprobs",
    "preference",
    "reward",
    "siglip",
    "token_loss",
]
