"""TRL's GRPO. It generates and scores as ever, and its loss runs on each pass as a part of the global batch."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
import transformers
import trl
from torch import Tensor, nn

from wholebatch.batching.shares import Window
from wholebatch.distributed.communicator import Communicator
from wholebatch.errors import notice
from wholebatch.integrations.accelerate import Step
from wholebatch.integrations.trl._base import mapped
from wholebatch.integrations.trl._rollouts import as_rows, counts_padding, dealt
from wholebatch.integrations.trl._stock_loss import Parts, StockLoss, Table
from wholebatch.losses.token_loss import logprobs, with_statistics
from wholebatch.losses.tokens import STANDARD
from wholebatch.objectives import Callback, Coupled, Objective
from wholebatch.swaps import swapped
from wholebatch.terms import Result

_SCORES = "_get_per_token_logps_and_entropies"
_READ = {"prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "num_items_in_batch"}
# TRL's other columns, and their names in a row: those of `losses.grpo`.
_NAMES = {"advantages": "advantage", "old_per_token_logps": "old", "ref_per_token_logps": "reference"}
_NAMES |= {"sampling_per_token_logps": "sampled"}
_EXTREMES = {"clip_ratio/low_min": min, "clip_ratio/high_max": max, "sampling/sampling_logp_difference/max": max}
_EXTREMES |= {f"sampling/{x}importance_sampling_ratio/{f.__name__}": f for x in ("", "raw_") for f in (min, max)}


class GRPOTrainer(StockLoss, trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the exact step, the fast paths, and the arguments of `WholeBatchMixin`.

    An `objective` gets rows with `input_ids`, `attention_mask`, `labels` and the columns of `wholebatch.losses.grpo`.
    """

    _stands_for = trl.GRPOTrainer
    _columns = frozenset[str]()
    _stock_methods = (*StockLoss._stock_methods, _SCORES)
    _evaluates_at_once = True
    _extremes = _EXTREMES

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._given, self._objective = self._objective, None
        self._counted: bool | None = None
        self._generated: tuple[float, int] = (1, 1)
        """The targets and rows of a generation batch, by whose ratio some loss types divide."""
        # A callback is tuned to one model, with its adapters in one state.
        self._scorers: dict[Any, Callback] = defaultdict(lambda: logprobs.at(self.temperature))

    @property
    def _has_candidates(self) -> bool:
        return self.use_vllm and getattr(self.vllm_generation, "return_sampling_mask", False)

    @property
    def _needs_own_head(self) -> bool:
        return not self._given and (self._has_candidates or self.args.cast_lm_head_to_fp32)

    def _own_objective(self, batches: list[Any]) -> Objective:
        self._others: dict[str, float] = {}
        if not (objective := self._given or super()._own_objective([])):
            raise ValueError(
                f"This drop-in cannot run GRPO with prompt learning, or with another compute_loss or {_SCORES}. "
                "Pass objective=wholebatch.losses.token_loss(total, count), or use trl.GRPOTrainer."
            )
        self._coupled = objective is not self._given and isinstance(objective, Coupled)
        return objective

    def _own_share(self, step: Step, batches: list[Any]) -> Any:
        self._began = time.perf_counter()
        if self._counted is None:
            self._counted = counts_padding(step, self.model)
        # TRL switches checkpointing off and on, which adds a hook each time. With that a step would tune itself anew.
        models = [module for module in self.model.modules() if isinstance(module, transformers.PreTrainedModel)]
        swaps = [(x, f"{name}_input_require_grads", _nothing) for x in models for name in ("enable", "disable")]
        with swapped([*swaps, (self, _SCORES, partial(self._scores, step))]):
            tables = self._to_train_on(batches) if self.model.training else self._to_evaluate(batches)
        return Window({"text": _text(x), "rows": x} if self._coupled else x for x in tables)

    def _to_train_on(self, batches: list[Any]) -> list[Table]:
        """Each is a slice of a generation batch, and a step may have slices of several."""
        slices = []
        for batch in batches:
            slices.append(self._prepare_inputs(batch))
            self._step += 1
        rows = len(slices[0]["advantages"]) * self.accelerator.num_processes * self.args.steps_per_generation
        self._generated = (fmean(int(x["num_items_in_batch"]) for x in slices), rows)
        self._others.clear()
        return list(map(self._table, slices))

    def _to_evaluate(self, batches: list[Any]) -> list[Table]:
        tables = []
        for examples, real in dealt(batches, self.args.eval_batch_size, self.num_generations_eval):
            table = self._table(self._prepare_inputs(examples))
            tables += [{key: column[:real] for key, column in table.items()}] if real else []
        own = [size for table in tables for size in table["completion_mask"].sum(1).tolist()]
        sizes = list(chain(*Communicator().all_gather_or_raise(own)))
        self._generated = (sum(sizes), len(sizes))
        return tables

    def _own_result(self, result: Result) -> None:
        super()._own_result(result)
        if self.model.training:
            self._logged["step_time"].append(time.perf_counter() - self._began)
            if self._coupled:
                self.__dict__.update(self._controller)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        return output._replace(num_samples=self._generated[1])

    def _table(self, batch: Mapping[str, Any]) -> Table:
        candidates = {"sampling_mask"} if self._has_candidates else set()
        if odd := set().union(*Communicator().all_gather_or_raise(batch.keys() - _READ - _NAMES.keys() - candidates)):
            raise ValueError(f"This drop-in trains on text alone, and a batch has {min(odd)!r}. Use trl.GRPOTrainer.")
        ids, attended = (torch.cat([batch[f"prompt_{x}"], batch[f"completion_{x}"]], 1) for x in ("ids", "mask"))
        columns = {ours: batch[theirs] for theirs, ours in _NAMES.items() if theirs in batch}
        targets = batch["completion_mask"] * batch.get("tool_mask", 1)
        return as_rows(ids, attended, targets, columns | _candidates(batch), bool(self._counted))

    def _scores(self, step: Step, model: nn.Module, ids: Tensor, attended: Tensor, width: int, **options: Any) -> Any:
        """The old or the reference's log-probabilities of the last `width` tokens."""
        targets = attended[:, -width:]
        rows = as_rows(ids, attended, targets, _candidates(options), bool(self._counted))
        state = (model is self.ref_model, *(parameter.requires_grad for parameter in model.parameters()))
        scorer = (lambda *call: _fused(*call)["logprobs"]) if self._needs_own_head else self._scorers[state]
        [found] = mapped(self._reference_step if model is self.ref_model else step, scorer, [rows])
        values = found[rows["completion_mask"][:, : found.shape[1]]]
        return found.new_zeros(targets.shape).masked_scatter(targets.cpu() != 0, values).to(ids.device), None, None

    def _alone(self, table: Table, changes: Mapping[str, Any]) -> tuple[Any, Table]:
        """To TRL a row's first token is its prompt, and the rest a completion in which only the targets count."""
        trainer, _ = super()._alone(table, changes)
        ids, mask, (items, rows) = table["input_ids"], table["completion_mask"].long(), self._generated
        batch = {"prompt_ids": ids[:, :1], "prompt_mask": mask[:, :1], "num_items_in_batch": torch.tensor(float(items))}
        columns = {theirs: table[ours] for theirs, ours in _NAMES.items() if ours in table}
        columns |= {"completion_ids": ids, "completion_mask": mask}
        batch |= {name: column[:, 1:] if column.ndim > 1 else column for name, column in columns.items()}

        setattr(trainer, _SCORES, lambda *_, **__: (table["outputs"][:, 1:], table["entropy"][:, 1:], None))
        # Only in training does it divide these rows' share of a generation batch by that batch's targets.
        trainer.model.training, trainer.current_gradient_accumulation_steps = True, 1
        trainer.args = copy.copy(self.args)
        trainer.args.steps_per_generation, trainer.args.report_to = rows / len(ids), []
        alone = dict.fromkeys(["reduce", "pad_across_processes"], lambda value, **_: value)
        vars(trainer.accelerator).update(alone, num_processes=1, is_main_process=False, sync_gradients=True)
        return trainer, batch

    def _stock_loss(self, table: Table, changes: Mapping[str, Any]) -> tuple[Any, dict[str, float]]:
        trainer, batch = self._alone(table, changes)
        loss = trainer.compute_loss(trainer.model, batch)
        self._controller = {name: getattr(trainer, name) for name in ("entropy_coef", "_last_world_entropy")}
        found = {name: values[-1] for name, values in trainer._logged.items()}
        absent = [x for x in found.keys() & self._extremes if math.isnan(found[x]) or not self._denominator(x, table)]
        return loss, {name: value for name, value in found.items() if name not in absent}

    def _denominator(self, term: str, table: Table) -> Any:
        targets = table["completion_mask"]
        if "logp_difference" in term:
            return (targets & ~table["sampled"].isnan()).sum()
        if term.startswith("sampling/"):
            per_token = self.vllm_importance_sampling_mode.startswith("token")
        elif "clip_ratio" in term:
            per_token = self.importance_sampling_level == "token"
        else:
            per_token = term in ("kl", "entropy") or (term == "loss" and self.loss_type == "bnpo")
        return targets.sum() if per_token else len(targets)

    def _made_up(self, targets: Tensor, random: Callable[..., Tensor]) -> Table:
        table = {name: -random(*targets.shape) * targets for name in ("outputs", "old", "reference", "sampled")}
        table["completion_mask"] = targets
        return table | {"advantage": random(len(targets)) - 0.5, "entropy": -table["outputs"].requires_grad_()}

    def _totals(self, table: Table, parts: Parts) -> dict[str, Any]:
        """In the trial too, the entropy of a pass has no gradient."""
        return super()._totals(table | {"entropy": table["entropy"].detach()}, parts)

    def _tried(self, parts: Parts) -> tuple[list[str], bool]:
        metrics, separable = super()._tried(parts)
        return metrics, separable and not (self._needs_own_head or self._entropy_bonus_enabled)

    def _inseparable(self, metrics: list[str]) -> Objective:
        options = "an entropy bonus, cast_lm_head_to_fp32 or vLLM's correction with top_k"
        if self.aux_loss_enabled:
            raise ValueError(
                f"A balance loss cannot be added under top_entropy_quantile, {options}. Set router_aux_loss_coef=0."
            )
        if self.top_entropy_quantile < 1 and not (self._needs_own_head or self._entropy_bonus_enabled):
            return self._together(with_statistics.at(self.temperature), metrics)
        if any(hasattr(parameter, "ds_id") for parameter in self.model.parameters()):
            raise ValueError(f"With {options}, rows need TRL's own head, which ZeRO 3 cannot run here. Use FSDP2.")
        notice(f"With {options}, rows run whole through TRL's own head. That costs time, not accuracy.")
        return self._together(_fused, metrics)


def _fused(model: nn.Module, rows: Table) -> Table:
    """Through TRL's head, which has a gradient for the entropy, and can normalise over each token's candidates."""
    inputs = {key: column for key, column in rows.items() if key in STANDARD}
    support = {"support_ids": rows["candidates"] - 1} if "candidates" in rows else {}
    output = model(**inputs, **support, labels=rows["labels"], fused_lm_head=True)
    found = {"logprobs": output.log_probs, "entropy": output.entropy}
    return {name: F.pad(column, (1, 0)) for name, column in found.items() if column is not None}


def _candidates(batch: Mapping[str, Any]) -> Table:
    """One more than their ids, since TRL pads them with -1 and rows are joined with zeros."""
    return {} if batch.get("sampling_mask") is None else {"candidates": batch["sampling_mask"] + 1}


def _text(table: Table) -> Table:
    return {key: column for key, column in table.items() if key in {*STANDARD, "labels", "candidates"}}


def _nothing() -> None:
    pass
