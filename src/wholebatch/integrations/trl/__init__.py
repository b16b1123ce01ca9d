"""TRL's trainers with the exact step and the fast paths. They take TRL's arguments, and those of `WholeBatchMixin`."""

from wholebatch.integrations.require import require

require("trl", "trl")

from wholebatch.integrations.trl._grpo import GRPOTrainer  # noqa: E402
from wholebatch.integrations.trl._kto import KTOTrainer  # noqa: E402
from wholebatch.integrations.trl._pairs import DPOTrainer, RewardTrainer  # noqa: E402
from wholebatch.integrations.trl._sft import SFTTrainer  # noqa: E402

__all__ = ["DPOTrainer", "GRPOTrainer", "KTOTrainer", "RewardTrainer", "SFTTrainer"]
