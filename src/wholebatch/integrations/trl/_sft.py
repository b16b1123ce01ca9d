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
        """TRL makes the padding of a packed row its last document, whose length depends on the other rows."""
        table = {key: column for key, column in batch.items() if key in {*STANDARD, "labels"}}
        if "attention_mask" in table or "position_ids" not in table:
            return table
        documents = (table["position_ids"] == 0).cumsum(1)
        earlier = documents < documents[:, -1:]
        blank = (table["input_ids"] == self.data_collator.pad_token_id) & (table["labels"] == IGNORE)
        attended = earlier | ~(earlier | blank).all(1, keepdim=True)
        if self.data_collator.padding_free:
            return {key: column[:, : max(int(attended.sum()), 1)] for key, column in table.items()}
        return table | {"attention_mask": attended.long()}

    def _denominator(self, term: str, table: Table) -> Any:
        return (table["labels"][:, 1:] != IGNORE).sum()
