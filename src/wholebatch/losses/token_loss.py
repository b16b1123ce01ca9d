"""The log-probabilities of a causal language model's labels, and any loss on them.

In a prefix tree a row's targets lie in several passes. The last of those reads the others' values, and gives the row.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch.batching import pytree
from wholebatch.batching.columns import Columns, concat, require_same_shared
from wholebatch.batching.input_spec import Carrying, InputSpec
from wholebatch.batching.shares import positive
from wholebatch.batching.tree import TreePass
from wholebatch.fast.head import log_probabilities
from wholebatch.losses.balance import LoadBalancingLoss
from wholebatch.losses.own_loss import require_decoder, signature
from wholebatch.losses.runner import Prepared, Runner, Tree, allowed_paths
from wholebatch.losses.tokens import IGNORE, STANDARD, padded_right, read
from wholebatch.objectives import Callback, Mean, ModelContext, Objective, Summed, TunedCallback

STATISTICS = ("entropy", "mean_logit", "is_top", "log_collision")
_VALUES = ("", 0)  # Where a pass carries its targets' values.


def _checked(temperature: float) -> float:
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, not {temperature!r}.")
    return temperature


class _Logprobs(TunedCallback):
    """`logprobs(model, batch)`: the log-probability of each label given the tokens before it, in the shape of `labels`.

    It is 0 where the label is -100, and for a row's first token. In `Step.map` and as an encoder of a `Coupled` it has
    every fast path of `causal_lm()`.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    >>> model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)), torch.randint(32, (6, 10))
    >>> found = wb.Step(model, wb.losses.causal_lm()).map(wb.losses.logprobs, {"input_ids": ids, "labels": ids})
    >>> torch.allclose(-found[:, 1:].mean(), model(input_ids=ids, labels=ids).loss)
    True
    """

    def __init__(self, temperature: float = 1.0, statistics: bool = False) -> None:
        self._temperature, self._statistics = _checked(temperature), statistics

    def at(self, temperature: float) -> "_Logprobs":
        """The same callback with the logits divided by `temperature`. Keep it, since each new one is tuned anew."""
        return _Logprobs(temperature, self._statistics)

    def __call__(self, model: nn.Module, batch: Any) -> Tensor:
        accepted, options = signature(model)
        labels, tokens = batch["labels"], read(_numbered(batch), accepted)
        output, wanted = model(**tokens.inputs, **options), tokens.targets != IGNORE
        logits = (output if isinstance(output, Tensor) else output["logits"])[:, -wanted.shape[1] :]
        places = tokens.targets[wanted]
        found = log_probabilities(logits[wanted].double() / self._temperature, labels.flatten()[places].long())
        found = found.to(labels.device, torch.promote_types(logits.dtype, torch.float32))
        return found.new_zeros(labels.numel()).index_copy(0, places, found).view(labels.shape)

    def bind(self, context: ModelContext, stream: str) -> tuple[Callback, InputSpec, Mapping[str, str]]:
        passes = _Passes(context, stream, allowed_paths(True), self._temperature, self._statistics, with_rows=False)

        def run(model: nn.Module, micro: _Rows, *earlier: Carrying) -> Any:
            return passes.run(model, micro, earlier, lambda found, more: {"logprobs": found, **more} if more else found)

        return run, passes.spec(ties_rows=bool(stream)), passes.runner.optimizations


logprobs = _Logprobs()
with_statistics = _Logprobs(statistics=True)
"""As an encoder of a `Coupled`, it gives `logprobs` and the `STATISTICS` by name."""


def token_loss(
    total: Callable[[Tensor, Any], Any],
    count: Callable[[Any], Any],
    *,
    group_size: int = 1,
    weights: Mapping[str, float] | None = None,
    temperature: float = 1.0,
    statistics: bool = False,
    balance: float = 0.0,
    fast: bool | Collection[str] = True,
) -> Objective:
    """Equals `total(logprobs(model, batch), batch) / count(batch)` on the global batch, with every fast path.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    >>> model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)), torch.randint(32, (6, 10))
    >>> def total(logprobs, rows):
    ...     chosen, rejected = logprobs.sum(1).view(-1, 2).T
    ...     return -F.logsigmoid(0.1 * (chosen - rejected)).sum()
    >>> pairs = wb.losses.token_loss(total, lambda rows: len(rows["labels"]) / 2, group_size=2)
    >>> wb.Step(model, pairs, micro_tokens=8).backward({"input_ids": ids, "labels": ids}).counts
    {'loss': 3.0}

    Args:
        total: `total(logprobs, rows)`: the sum of the loss over some rows, or a dict of such sums. `rows` has every
            column of the batch, per row or per token, aligned with `logprobs`. It may be called twice on a row.
        count, weights: As for `Mean`. `count` gets the same `rows`, on the host.
        group_size: Each run of that many rows reaches `total` together and in order, wherever its tokens ran.
        temperature: What the logits are divided by.
        statistics: `total`'s rows also have, at each label and without a gradient, the `entropy` of the model's
            distribution, its `mean_logit`, `is_top`: 1 where the label is the likeliest token, and `log_collision`:
            the log of the sum of the squared probabilities.
        balance: The weight of a mixture of experts' balance loss over all attended tokens, as the term `balance`.
        fast: As for `causal_lm()`.
    """
    if not callable(total) or not callable(count):
        raise TypeError("token_loss takes two functions: total(logprobs, rows) and count(rows).")
    return _TokenLoss(
        total,
        count,
        positive("group_size", group_size),
        weights,
        _checked(temperature),
        statistics,
        balance,
        allowed_paths(fast),
    )


@dataclass(eq=False)
class _TokenLoss(Objective):
    total: Callable[[Tensor, Any], Any]
    count: Callable[[Any], Any]
    group_size: int
    weights: Mapping[str, float] | None
    temperature: float
    statistics: bool
    balance: float
    allowed: frozenset[str]

    def bind(self, context: ModelContext) -> Mean | Summed:
        passes = _Passes(context, "", self.allowed, self.temperature, self.statistics, True, self.balance)

        def total(model: nn.Module, micro: _Rows, *earlier: Carrying) -> Any:
            return passes.run(model, micro, earlier, self.total if len(micro.places) else lambda *_: {})

        def count(micro: _Rows) -> Any:
            return self.count(micro.rows) if len(micro.places) else {}

        spec = replace(passes.spec(ties_rows=self.group_size > 1 or bool(passes.balance)), group_size=self.group_size)
        mean = Mean(total, count, weights=self.weights, spec=spec, optimizations=passes.runner.optimizations)
        return passes.balance.added_to(mean) if passes.balance else mean


class _Rows(NamedTuple):
    """A pass, and the rows that are complete with it."""

    prepared: Prepared
    rows: Any
    places: Tensor
    """Each label's place in a zero, then the values of the `sources`, then the pass's own."""
    sources: tuple[int, ...] | None = None
    """Which of the passes that it reads have targets of those rows. None outside a tree."""


class _Passes:
    def __init__(
        self,
        context: ModelContext,
        stream: str,
        allowed: frozenset[str],
        temperature: float,
        statistics: bool,
        with_rows: bool,
        balance: float = 0.0,
    ) -> None:
        require_decoder(context.model)
        accepted, options = signature(context.model)
        self._accepted, sample = accepted or STANDARD, context.sample(stream)
        self.balance = LoadBalancingLoss.weighted(context, options, balance) if balance else None
        self.runner = Runner(
            context, allowed, sample, options | ({"output_router_logits": True} if self.balance else {})
        )
        self._temperature, self._statistics, self._with_rows = temperature, statistics, with_rows

    def spec(self, ties_rows: bool) -> InputSpec:
        spec = self.runner.spec(self._prepare, self._link, ties_rows)
        return replace(spec, after_collate=partial(_aligned_right, self._accepted)) if self._with_rows else spec

    def run(self, model: nn.Module, micro: _Rows, earlier: tuple[Carrying, ...], use: Callable[..., Any]) -> Any:
        """`use(logprobs, rows)` for the rows that are complete with this pass."""
        seen: list[Tensor] = []
        observe = (lambda *chunk: seen.append(_statistics(*chunk))) if self._statistics else None
        own, output, state = self.runner.run(
            model, micro.prepared, earlier, temperature=self._temperature, observe=observe
        )
        own = own[:, None]
        if self._statistics:
            own = torch.cat([own, torch.cat([own.new_empty(0, len(STATISTICS)), *seen])], 1)
        sources = [earlier[at].state[_VALUES].to(own.device) for at in micro.sources or ()]
        values, index = F.pad(torch.cat([*sources, own]), (0, 0, 1, 0)), micro.places.to(own.device)
        found, *statistics = values.index_select(0, index.flatten()).view(*index.shape, own.shape[1]).unbind(2)
        columns = {name: x.detach() for name, x in zip(STATISTICS, statistics, strict=False)}
        result = use(found.contiguous(), {**micro.rows, **columns} if columns else micro.rows)
        result = (result, self.balance.sums(output, micro.prepared.tokens)) if self.balance else result
        return result if micro.sources is None else Carrying(result, {**state, _VALUES: own})

    def _prepare(self, batch: Any) -> _Rows:
        prepared = self.runner.prepare(batch)
        return _Rows(prepared, batch if self._with_rows else {}, self._index(batch, torch.arange(prepared.total)))

    def _index(self, batch: Any, places: Tensor) -> Tensor:
        """In the shape of the labels, one more than the `places` of the batch's targets, and 0 elsewhere."""
        targets = self.runner.targets(_numbered(batch))
        index = targets.new_zeros(batch["labels"].numel())
        return index.index_copy_(0, targets, places.to(targets.device) + 1).view(batch["labels"].shape)

    def _link(self, tree: Tree) -> list[TreePass]:
        ends = [*accumulate((len(prepared.targets) for prepared in tree.passes), initial=0)]
        bounds, sizes = torch.tensor(ends), [len(self.runner.targets(batch)) for batch in tree.batches]
        indices = list(map(self._index, tree.batches, tree.places.split(sizes)))
        complete: dict[int, list[tuple[int, int]]] = {}
        for at, (index, size) in enumerate(zip(indices, tree.group_sizes, strict=True)):
            last = F.pad(index, (1, 0)).view(len(index) // size, -1).amax(1).repeat_interleave(size)
            for row, number in enumerate((torch.searchsorted(bounds, last) - 1).clamp(min=0).tolist()):
                complete.setdefault(number, []).append((at, row))
        columns = [
            Columns.of({"index": x, "rows": batch if self._with_rows else {}})
            for x, batch in zip(indices, tree.batches, strict=True)
        ]
        require_same_shared(columns, "The batch")

        found = []
        for number, (cut, prepared) in enumerate(zip(tree.cuts, tree.passes, strict=True)):
            rows = complete.get(number, [])
            taken = [columns[at].take([row for _, row in some]) for at, some in groupby(rows, key=lambda x: x[0])]
            joined = _joined(taken or [columns[0].take([])])
            owners = torch.searchsorted(bounds, index := joined["index"]) - 1
            sources = [at for at in owners.unique().tolist() if 0 <= at < number]
            reads = list(dict.fromkeys([*(at for at, _ in cut.reads), *sources]))
            shifts, filled = torch.zeros_like(bounds), 0  # The last serves the places without a target.
            for at in [*sources, number]:
                shifts[at], filled = filled - ends[at], filled + ends[at + 1] - ends[at]
            micro = _Rows(prepared, joined["rows"], index + shifts[owners], tuple(map(reads.index, sources)))
            found.append(TreePass(micro, reads, rows))
        return found


def _numbered(batch: Any) -> dict[str, Any]:
    """With each label's place in the flattened labels for that label."""
    if (
        not isinstance(batch, Mapping)
        or not isinstance(labels := batch.get("labels"), Tensor)
        or "shift_labels" in batch
    ):
        raise TypeError(
            f"Log-probabilities need 'labels' in the shape of 'input_ids': unshifted, {IGNORE} for no target."
        )
    places = torch.arange(labels.numel(), device=labels.device).view(labels.shape)
    return {**batch, "labels": places.where(labels != IGNORE, IGNORE)}


def _aligned_right(inputs: Collection[str], batch: Any) -> Any:
    """`padded_right` moves each column that is as wide as the labels, so the loss's own must all be one of tokens."""
    if (moved := padded_right(batch)) is batch:
        return batch
    padding = batch["attention_mask"] == 0
    for path, column in pytree.leaves(batch).items():
        if path[0] not in inputs and path != ("labels",) and getattr(column, "ndim", 0) > 1:
            values = torch.as_tensor(column)
            if values.shape[:2] != padding.shape or len(values[padding].double().nan_to_num().unique()) > 1:
                raise ValueError(
                    f"These Rows are padded on the left, and {pytree.name(path)} is not padded as the labels are, so "
                    "it is not known which tokens it belongs to. Pad on the right, or give it a value for each token."
                )
    return moved


def _joined(parts: list[Columns]) -> Any:
    """Their rows, with the labels padded by `IGNORE` and all else by zeros."""
    path = ("rows", "labels")
    if path not in parts[0].per_row:
        return concat(parts).tree
    joined = concat([part.with_leaves({path: part.per_row[path] - IGNORE}) for part in parts])
    return joined.with_leaves({path: joined.per_row[path] + IGNORE}).tree


def _statistics(logits: Tensor, targets: Tensor) -> Tensor:
    logs = logits.log_softmax(-1)
    collision = 2 * torch.linalg.vector_norm(probabilities := logs.exp(), dim=-1).log()
    entropy = -torch.linalg.vecdot(probabilities, logs.clamp_(min=torch.finfo(logs.dtype).min))
    return torch.stack([entropy, logits.mean(-1), logits.argmax(-1) == targets, collision], 1)
