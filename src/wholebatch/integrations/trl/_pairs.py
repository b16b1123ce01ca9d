"""TRL's trainers on pairs. Their collators put all chosen rows before all rejected ones, and here the two alternate."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import trl
from torch import Tensor

from wholebatch.batching.shares import Window
from wholebatch.integrations.accelerate import Step
from wholebatch.integrations.trl._precomputing import Precomputing
from wholebatch.integrations.trl._stock_loss import Parts, StockLoss, Table
from wholebatch.losses.reward import PairScores
from wholebatch.losses.token_loss import with_statistics
from wholebatch.losses.tokens import IGNORE
from wholebatch.objectives import Coupled, Objective

_REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")
_TEXT = ("input_ids", "attention_mask", "labels")
# The terms that are means over targets, and the rows that have those.
_PER_TOKEN = {"entropy": slice(None), "logits/rejected": slice(1, None, 2)}
_PER_TOKEN |= dict.fromkeys(["sft_loss", "logits/chosen", "mean_token_accuracy"], slice(0, None, 2))


class _Pairs(StockLoss):
    """A column of one dimension has a value for each pair, which both of its rows get."""

    _group_size = 2

    def _table(self, batch: Mapping[str, Any]) -> Table:
        return {key: torch.stack(x.chunk(2) if x.ndim > 1 else (x, x), 1).flatten(0, 1) for key, x in batch.items()}

    def _batch(self, table: Table) -> Table:
        return {key: torch.cat([x[::2], x[1::2]]) if x.ndim > 1 else x[::2] for key, x in table.items()}

    def _denominator(self, term: str, table: Table) -> Any:
        if term in _PER_TOKEN:
            return table["completion_mask"][_PER_TOKEN[term], 1:].sum()
        return len(table["input_ids"]) // 2


class RewardTrainer(_Pairs, trl.RewardTrainer):
    """`trl.RewardTrainer` with the exact step, trimmed passes, and the arguments of `WholeBatchMixin`."""

    _stands_for = trl.RewardTrainer
    _columns = frozenset({"input_ids", "attention_mask", "margin"})

    def _made_up(self, targets: Tensor, random: Callable[..., Tensor]) -> Table:
        return {"outputs": 4 * random(len(targets), 1), "margin": random(len(targets))}

    def _separable(self, total: Callable[..., Any], count: Callable[..., Any], weights: dict[str, float]) -> Objective:
        return PairScores(total, count, weights)


class DPOTrainer(_Pairs, Precomputing, trl.DPOTrainer):
    """`trl.DPOTrainer` with the exact step, the fast paths, and the arguments of `WholeBatchMixin`."""

    _stands_for = trl.DPOTrainer
    _columns = frozenset({"input_ids", "attention_mask", "completion_mask", *_REFERENCE})

    def _table(self, batch: Mapping[str, Any]) -> Table:
        table = super()._table(batch)
        return table | {"labels": table["input_ids"].masked_fill(table["completion_mask"] == 0, IGNORE)}

    def _alone(self, table: Table, changes: Mapping[str, Any]) -> tuple[Any, Table]:
        return super()._alone(table, {"precompute_ref_logps": True, **changes})

    def _made_up(self, targets: Tensor, random: Callable[..., Tensor]) -> Table:
        reference = {name: -6 * random(len(targets)) for name in _REFERENCE}
        return super()._made_up(targets, random) | reference | {"completion_mask": targets.long()}

    def _parts(self) -> Parts:
        """The loss type `sft` is a mean over targets, and the others over pairs."""
        parts: dict[str, Any] = {}
        for kind, weight in zip(self.loss_types, self.loss_weights, strict=True):
            part = parts.setdefault("sft_loss" if kind == "sft" else "loss", {"loss_types": [], "loss_weights": []})
            part["loss_types"].append(kind)
            part["loss_weights"].append(weight)
        return parts

    def _own_objective(self, batches: list[Any]) -> Objective | None:
        objective = super()._own_objective(batches)
        self._coupled = isinstance(objective, Coupled)
        return objective

    def _inseparable(self, metrics: list[str]) -> Objective:
        if self.aux_loss_enabled:
            raise ValueError(
                f"With these options, loss_type={self.loss_types} ties the pairs of a batch together, and a balance "
                "loss cannot be added to it. Set router_aux_loss_coef=0."
            )
        return self._together(with_statistics, metrics)

    def _own_share(self, step: Step, batches: list[Any]) -> Any:
        tables = self._tables(batches)
        if not self.precompute_ref_logps:
            tables = [x | _Pairs._table(self, sums) for x, sums in zip(tables, self._sums(step, tables), strict=True)]
        return Window({"text": _text(x), "rows": x} if self._coupled else x for x in tables)

    def _sums(self, step: Step, tables: list[Table]) -> list[Table]:
        """For each pair, the reference's log-probabilities of its answers, added up by TRL."""
        found = []
        for table, outputs in zip(tables, self._reference(step, list(map(_text, tables))), strict=True):
            trainer, batch = self._alone(table | {"outputs": outputs}, {})
            sums = trl.DPOTrainer.compute_ref_log_probs(trainer, trainer.model, batch)
            found.append(dict(zip(_REFERENCE, sums, strict=True)))
        return found


def _text(table: Table) -> Table:
    return {key: table[key] for key in _TEXT}
