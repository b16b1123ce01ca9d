"""The flags of `wholebatch sft`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from wholebatch.training.settings import Settings, setting

DEFAULT_MAX_LENGTH = 2048


@dataclass(kw_only=True)
class SftSettings(Settings):
    """Fine-tune a causal language model, with the loss averaged over the target tokens of the global batch."""

    command: ClassVar[str] = "sft"

    columns: str | None = None
    """Columns for roles whose usual names are not found, as in prompt=title,completion=body."""
    max_length: int | None = setting(None, least=2)
    """Tokens per row. Longer rows are cut on the right. Default: 2048, or the model's limit if that is lower."""

    train_on_prompt: bool = False
    """Make every token after the first a target, not only the answers."""
    choice_data: str | None = setting(None, free=True)  # Its content is compared instead.
    """Multiple-choice questions in MMLU's layout, whose accuracy is part of each evaluation."""
    samples: int = setting(0, least=0, free=True)
    """Prompts of the data that the report shows answered, before and after training."""
    sample_tokens: int = setting(64, least=1, free=True)
    """Most tokens in each of those answers."""
    merge: bool = setting(False, free=True)
    """Also write OUT/merged, a whole model with the adapter added in. A finished run needs its last checkpoint."""
    dry_run: bool = setting(False, free=True)
    """Show rows with their targets marked, token statistics and the plan. Loads no weights, and needs no --out."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.merge and not self.lora_rank:
            yield "--merge needs --lora-rank. Without an adapter, OUT/model is already the whole model."
