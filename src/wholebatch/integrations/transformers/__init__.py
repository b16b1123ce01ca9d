"""`transformers.Trainer` with the exact step, and a mixin that gives it to other trainers."""

from wholebatch.integrations.require import require

require("transformers", "transformers")
require("transformers", "accelerate")

from wholebatch.integrations.transformers._trainer import Trainer, WholeBatchMixin  # noqa: E402

__all__ = ["Trainer", "WholeBatchMixin"]
