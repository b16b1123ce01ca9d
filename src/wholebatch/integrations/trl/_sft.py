"""TRL's supervised trainer."""

from collections.abc import Mapping
from typing import Any

import trl
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from wholebatch.integrations.trl._stock_loss import StockLoss, Table
from wholebatch.losses.tokens import IGNORE, STANDARD

_BOUNDARIES = {"position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}


class SFTTrainer(StockLoss, trl.SFTTrainer):
    """`trl.SFTTrainer` with the exact step, the fast paths, and the arguments of `WholeBatchMixin`."""

    _stands_for = trl.SFTTrainer

    @property
    def _columns(self) -> frozenset[str]:  # type: ignore[override]
        """Another collator's `position_ids` need not mean documents that are to be kept apart."""
        packs = type(self.data_collator) is DataCollatorForLanguageModeling
        return frozenset({"input_ids", "attention_mask", "labels", *(_BOUNDARIES if packs else ())})

    def _is_plain(self) -> bool:
        smoothed = self.label_smoother is not None and self.args.loss_type == "nll"
        return super()._is_plain() and self.compute_loss_func is None and not smoothed

    def _table(self, batch: Mapping[str, Any]) -> Table:
        return {key: column for key, column in batch.items() if key in {*STANDARD, "labels"}}

    def _denominator(self, term: str, table: Table) -> Any:
        return (table["labels"][:, 1:] != IGNORE).sum()
