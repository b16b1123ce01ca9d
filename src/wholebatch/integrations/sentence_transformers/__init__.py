"""The cached losses of sentence-transformers on wholebatch's planner, and a wrapper that caches its other losses."""

from wholebatch.integrations.require import require

require("sentence-transformers", "sentence_transformers")

from wholebatch.integrations.sentence_transformers._losses import (  # noqa: E402
    Cached,
    CachedGISTEmbedLoss,
    CachedMultipleNegativesRankingLoss,
)
from wholebatch.integrations.sentence_transformers._trainer import SentenceTransformerTrainer  # noqa: E402

__all__ = ["Cached", "CachedGISTEmbedLoss", "CachedMultipleNegativesRankingLoss", "SentenceTransformerTrainer"]
