"""TRL's own `compute_loss`, run on outputs that the fast paths have computed. No loss of TRL's is written here."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import trl
from torch import Tensor, nn

from wholebatch.batching.shares import Window
from wholebatch.distributed.communicator import Communicator
from wholebatch.integrations.accelerate import Step
from wholebatch.integrations.trl._base import DropIn
from wholebatch.losses.token_loss import STATISTICS, token_loss
from wholebatch.losses.tokens import IGNORE
from wholebatch.objectives import Callback, Coupled, Objective
from wholebatch.terms import Result

Table = dict[str, Tensor]
"""Columns with a row for each sequence: those of a batch, and the model's `outputs` and statistics."""

Parts = Mapping[str, Mapping[str, Any]]
"""The terms that add up to the loss, each with the attributes under which the trainer computes it alone."""

_FIELDS = {"outputs": "log_probs", "mean_logit": "mean_logits", "log_collision": "log_sum_sq_probs"}
_TRIED = (12, 14)


class StockLoss(DropIn):
    """Each pass's mean loss and metrics are TRL's, and count as much as their denominators in that pass."""

    _group_size: ClassVar[int] = 1
    _stock_methods: ClassVar[tuple[str, ...]] = ("compute_loss", "_compute_loss")
    _extremes: ClassVar[Mapping[str, Callable[..., float]]] = {"min_reward": min, "max_reward": max}
    _columns: frozenset[str]
    """The keys that a batch may have. With others, such as those of images, the trainer runs as under the mixin."""

    def _table(self, batch: Mapping[str, Any]) -> Table:
        """From a batch of the collator."""
        raise NotImplementedError

    def _batch(self, table: Table) -> Table:
        """The same columns in the collator's order of rows."""
        return table

    def _denominator(self, term: str, table: Table) -> Any:
        raise NotImplementedError

    def _parts(self) -> Parts:
        return {"loss": {}}

    def _made_up(self, targets: Tensor, random: Callable[..., Tensor]) -> Table:
        """Outputs and further columns for a trial, in which the model is far from any reference."""
        return {name: -random(*targets.shape) * targets for name in ("outputs", *STATISTICS)}

    def _separable(self, total: Callable[..., Any], count: Callable[..., Any], weights: dict[str, float]) -> Objective:
        balance = self.router_aux_loss_coef if self.aux_loss_enabled else 0.0  # type: ignore[attr-defined]
        options: dict[str, Any] = {"group_size": self._group_size, "temperature": getattr(self, "temperature", 1.0)}
        return token_loss(total, count, weights=weights, statistics=True, balance=balance, **options)

    def _inseparable(self, metrics: list[str]) -> Objective:
        raise self._unknown("it is not a mean over rows or tokens")

    def _together(self, encode: Callback, metrics: list[str]) -> Objective:
        """TRL's loss runs once, on the global batch's `rows` and what `encode` makes of its `text`."""

        def loss(model: nn.Module, batch: Mapping[str, Table]) -> dict[str, Any]:
            table = {**batch["rows"], **batch["text"]}
            value, found = self._stock_loss({"outputs": table.pop("logprobs"), **table}, {})
            self._others.update({name: found.pop(name) for name in found.keys() & self._extremes})
            return {"loss": value, **found}

        def count(batch: Mapping[str, Table]) -> dict[str, Any]:
            return {name: self._denominator(name, batch["rows"]) for name in ("loss", *metrics)}

        return Coupled({"text": encode}, loss, weights=dict.fromkeys(metrics, 0), count=count)

    def _is_plain(self) -> bool:
        """Whether the loss is TRL's, and reads the model at the labels of a text only."""
        names = [name for name in self._stock_methods if hasattr(self._stands_for, name)]
        stock = all(getattr(getattr(self, x), "__func__", None) is getattr(self._stands_for, x) for x in names)
        prompted = getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)
        return stock and not prompted and not getattr(self, "_is_vision_dataset", False)

    def _own_objective(self, batches: list[Any]) -> Objective | None:
        keys = set().union(*Communicator().run_on_all(lambda: {key for batch in batches for key in batch}))
        if not (self._is_plain() and keys <= self._columns):
            return None
        parts = self._parts()
        self._others: dict[str, float] = {}
        try:
            metrics, separable = self._tried(parts)
        except (AttributeError, KeyError, TypeError) as error:
            raise self._unknown(f"it uses the model or the batch in another way ({error!r})") from error
        if not separable:
            return self._inseparable(metrics)

        def total(outputs: Tensor, rows: Table) -> dict[str, Any]:
            return self._totals({**rows, "outputs": outputs}, parts)

        def count(rows: Table) -> dict[str, Any]:
            return {name: self._denominator(name, rows) for name in (*parts, *metrics)}

        return self._separable(total, count, dict.fromkeys(metrics, 0))

    def _own_share(self, step: Step, batches: list[Any]) -> Any:
        return Window(self._tables(batches))

    def _tables(self, batches: list[Any]) -> list[Table]:
        def read(batch: Any) -> Table:
            if odd := batch.keys() - self._columns:
                raise ValueError(f"A batch has {min(odd)!r}, which the first had not. Give all batches the same keys.")
            return self._table(self._on_host(batch))

        with Communicator().propagate_errors():
            tables = list(map(read, batches))
            masks = [x.get("attention_mask", torch.ones_like(x["input_ids"])) for x in tables]
            self._count_tokens(sum(int(mask.sum()) for mask in masks))
        if self.model.training:
            self._others.clear()
        return tables

    def _own_result(self, result: Result) -> None:
        """The metrics that are no means over rows or tokens."""
        everyone = Communicator().all_gather_or_raise(self._others)
        for name, pick in self._extremes.items():
            if values := [theirs[name] for theirs in everyone if name in theirs]:
                self._others[name] = pick(values)
        if "balance" in result.terms:
            self._others["aux_loss"] = result.terms["balance"]
        for name, value in self._others.items() if self.model.training else ():
            self._logged[name].append(value)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._others = {}
        output = super().evaluation_loop(*args, **kwargs)
        self._logged.update({name: [value] for name, value in self._others.items()})
        return output

    def _totals(self, table: Table, parts: Parts) -> dict[str, Any]:
        means: dict[str, Any] = {}
        for name, changes in parts.items():
            means[name], metrics = self._stock_loss(table, changes)
        for name in metrics.keys() & self._extremes:  # Unlike a sum, it does not matter that a pass may run twice.
            value = metrics.pop(name)
            self._others[name] = self._extremes[name](value, self._others.get(name, value))
        counts = {name: int(self._denominator(name, table)) for name in means | metrics}
        return {name: value * counts[name] if counts[name] else 0.0 for name, value in (means | metrics).items()}

    def _stock_loss(self, table: Table, changes: Mapping[str, Any]) -> tuple[Any, dict[str, float]]:
        """TRL's loss and metrics, if these rows were the whole batch."""
        trainer, batch = self._alone(table, changes)
        loss = trainer.compute_loss(trainer.model, batch)
        return loss, {name: values[-1] for name, values in trainer._logged.items() if name != "num_tokens"}

    def _alone(self, table: Table, changes: Mapping[str, Any]) -> tuple[Any, Table]:
        """A copy of the trainer on one process, whose model answers from `table`, and the batch for it."""
        table, trainer = self._batch(table), copy.copy(self)
        gathers = dict.fromkeys(["gather", "gather_for_metrics"], lambda value: value)
        device, model = table["outputs"].device, _Answering(table, self.model.training)
        trainer.accelerator = SimpleNamespace(device=device, parallelism_config=None, autocast=nullcontext, **gathers)
        trainer._metrics = defaultdict(lambda: defaultdict(list))
        vars(trainer).update(model=model, ref_model=model, aux_loss_enabled=False, **changes)
        return trainer, {key: column for key, column in table.items() if key in self._columns}

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _tried(self, parts: Parts) -> tuple[list[str], bool]:
        """The metrics that are means, and whether single rows or pairs add up to the stock loss of made-up rows."""
        generator, (rows, width), size = torch.Generator().manual_seed(0), _TRIED, self._group_size
        attended = torch.arange(width) < torch.arange(3, 3 + rows)[torch.randperm(rows, generator=generator), None]
        targets, ids = attended & (torch.arange(width) > 1), torch.zeros(_TRIED, dtype=torch.long)
        table = {"input_ids": ids, "attention_mask": attended.long(), "labels": ids.where(targets, IGNORE)}
        table |= self._made_up(targets, lambda *shape: torch.rand(shape, generator=generator))
        leaf = table["outputs"].requires_grad_()
        whole, metrics = self._stock_loss(table, {})
        pieces = [
            self._totals({key: x[at : at + size] for key, x in table.items()}, parts) for at in range(0, rows, size)
        ]
        self._others.clear()
        joined: Any = sum(piece[name] / self._denominator(name, table) for piece in pieces for name in parts)
        expected, found = (torch.autograd.grad(loss, leaf)[0] for loss in (whole, joined))
        alike = (found - expected).norm() <= 1e-4 * expected.norm() and torch.isclose(joined, whole, 1e-4, 1e-6)
        return [name for name in metrics if name not in self._extremes], bool(alike)

    def _unknown(self, why: str) -> ValueError:
        return ValueError(
            f"The loss of {self._stands_for.__name__} in TRL {trl.__version__} is not one that this drop-in can run: "
            f"{why}. Install TRL 1.21, or pass objective=."
        )


class _Answering:
    """Stands for the model. It takes only the call whose outputs `table` has, and gives nothing but those."""

    is_activation_checkpointing = is_gradient_checkpointing = False
    activation_checkpointing_enable = activation_checkpointing_disable = None
    gradient_checkpointing_enable = gradient_checkpointing_disable = None

    def __init__(self, table: Table, training: bool) -> None:
        self._table, self.training = table, training

    def __call__(
        self, *, labels: Any = None, fused_lm_head: bool = False, use_cache: bool = False, **inputs: Any
    ) -> Any:
        table = self._table
        if "input_ids" not in inputs or any(value is not table.get(key) for key, value in inputs.items()):
            raise TypeError("The model is called on other inputs than the batch's.")
        if not fused_lm_head:
            if "is_top" in table:
                raise TypeError("The loss asks for all logits.")
            return SimpleNamespace(logits=table["outputs"])
        fields = {_FIELDS.get(name, name): table[name][:, 1:] for name in ("outputs", *STATISTICS) if name in table}
        top = {"is_top1": fields.pop("is_top") > 0} if "is_top" in fields else {}
        return SimpleNamespace(label_mask=labels[:, 1:] != IGNORE, **fields, **top)
