"""TRL's KTO. Its baseline is taken over the global batch first, and the loss is then a mean over rows."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
import trl
from torch import Tensor

from wholebatch.batching.shares import Window
from wholebatch.distributed.communicator import Communicator
from wholebatch.integrations.accelerate import Step
from wholebatch.integrations.trl._base import mapped
from wholebatch.integrations.trl._precomputing import Precomputing
from wholebatch.integrations.trl._stock_loss import Parts, Table
from wholebatch.losses.token_loss import logprobs
from wholebatch.losses.tokens import IGNORE
from wholebatch.objectives import Objective
from wholebatch.terms import Result

_TEXT = ("input_ids", "attention_mask", "completion_mask")
_SIDES = {"chosen": True, "rejected": False}
_BY_SIDE = [f"{name}/{side}" for name in ("logits", "logps", "rewards") for side in _SIDES]


class KTOTrainer(Precomputing, trl.KTOTrainer):
    """`trl.KTOTrainer` with the exact step, the fast paths, and the arguments of `WholeBatchMixin`."""

    _stands_for = trl.KTOTrainer
    _columns = frozenset({*_TEXT, *(f"KL_{key}" for key in _TEXT), "label", "ref_logps", "ref_KL_logps"})
    _stock_methods = (*Precomputing._stock_methods, "_compute_kl_logps", "compute_ref_log_probs")
    _evaluates_at_once = True

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, *others: Any) -> Any:
        """TRL gives each prompt its neighbour's answer within what it takes for a batch."""
        whole, processes = copy.copy(args), 1 if args.accelerator_config.split_batches else args.world_size
        whole.per_device_train_batch_size *= args.gradient_accumulation_steps * processes
        return super()._prepare_dataset(dataset, processing_class, whole, *others)

    def _own_objective(self, batches: list[Any]) -> Objective | None:
        if (objective := super()._own_objective(batches)) is None and self.calculate_KL:
            raise ValueError(
                "KTO's baseline cannot be taken over the global batch with images, prompt learning, further inputs "
                'from a collator, or overridden log-probabilities. Set loss_type="apo_zero_unpaired", which has none.'
            )
        return objective

    def _table(self, batch: Mapping[str, Any]) -> Table:
        return {**batch, **_text(batch)}

    def _own_share(self, step: Step, batches: list[Any]) -> Any:
        tables = self._tables(batches)
        if not self.precompute_ref_logps:
            tables = [table | sums for table, sums in zip(tables, self._sums(step, tables), strict=True)]
        baseline = 0.0
        if self.calculate_KL:
            found = mapped(step, logprobs, [_text(table, "KL_") for table in tables])
            own = [(x.sum(1) - table["ref_KL_logps"].cpu()).tolist() for x, table in zip(found, tables, strict=True)]
            ratios = [x for theirs in Communicator().all_gather_or_raise(own) for part in theirs for x in part]
            baseline = sum(ratios) / max(len(ratios), 1)
        return Window(
            {key: column for key, column in table.items() if "KL_" not in key}
            | {"baseline": torch.full((len(table["label"]),), baseline)}
            for table in tables
        )

    def _sums(self, step: Step, tables: list[Table]) -> list[Table]:
        """The reference's log-probability of each answer, and of each mismatched one. Their prompt runs once."""
        prefixes = ["", "KL_"] if self.calculate_KL else [""]
        found = iter(self._reference(step, [_text(table, prefix) for table in tables for prefix in prefixes]))
        return [{f"ref_{prefix}logps": next(found).sum(1) for prefix in prefixes} for _ in tables]

    def _alone(self, table: Table, changes: Mapping[str, Any]) -> tuple[Any, Table]:
        """The mismatched rows do not run again: each one's log-ratio is given as the `baseline`."""
        ratios = table.get("mismatched", table["baseline"])
        given = {"precompute_ref_logps": True, "_compute_kl_logps": lambda *_: ratios}
        return super()._alone(table | {"ref_KL_logps": torch.zeros_like(ratios)}, {**given, **changes})

    def _totals(self, table: Table, parts: Parts) -> dict[str, Any]:
        """In the trial too, a pass has only the baseline."""
        return super()._totals({key: x for key, x in table.items() if key != "mismatched"}, parts)

    def _stock_loss(self, table: Table, changes: Mapping[str, Any]) -> tuple[Any, dict[str, float]]:
        loss, metrics = super()._stock_loss(table, changes)
        metrics.pop("rewards/margins", None)
        return loss, dict.fromkeys(_BY_SIDE, 0.0) | metrics

    def _denominator(self, term: str, table: Table) -> Any:
        name, _, side = term.partition("/")
        rows = table["label"].bool() == _SIDES[side] if side in _SIDES else slice(None)
        targets = table["completion_mask"][rows, 1:]
        return targets.sum() if name in ("entropy", "logits") else len(targets)

    def _made_up(self, targets: Tensor, random: Callable[..., Tensor]) -> Table:
        rows = len(targets)
        columns = {"label": torch.arange(rows) % 3 > 0, "ref_logps": -6 * random(rows), "baseline": torch.ones(rows)}
        columns |= {"mismatched": torch.linspace(-2, 4, rows), "completion_mask": targets.long()}
        return super()._made_up(targets, random) | columns

    def _own_result(self, result: Result) -> None:
        if all(result.counts.get(f"rewards/{side}") for side in _SIDES):
            self._others["rewards/margins"] = result.terms["rewards/chosen"] - result.terms["rewards/rejected"]
        super()._own_result(result)


def _text(batch: Mapping[str, Any], prefix: str = "") -> Table:
    ids, attended, targets = (batch[prefix + key] for key in _TEXT)
    return {"input_ids": ids, "attention_mask": attended, "labels": ids.masked_fill(targets == 0, IGNORE)}
