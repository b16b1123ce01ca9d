"""Passes of a causal language model, on the fast paths that it allows: the log-probabilities of targets."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wholebatch.batching.input_spec import Carrying, InputSpec
from wholebatch.batching.tree import Cut, Shared, TreePass
from wholebatch.errors import notice
from wholebatch.fast import noise, passes
from wholebatch.fast.carry import Carry, State
from wholebatch.fast.head import Head, log_probabilities
from wholebatch.fast.passes import Pass
from wholebatch.fast.patch import rewritten
from wholebatch.fast.paths import PATHS, Choice
from wholebatch.fast.rows import Share, packing
from wholebatch.losses.own_loss import signature
from wholebatch.losses.tokens import IGNORE, Tokens, first_labels, padded_right, read
from wholebatch.objectives import ModelContext

_COSTS = {
    "trim": "keeps all padding",
    "pack": "runs padded rows",
    "share": "runs every row whole",
    "head": "computes full logits",
}
_SKIPS = "the model skips layers at random. Set its layerdrop or drop path rate to 0 (--dropout 0)."
_NOISY = "shared dropout or jitter would change a loss that ties rows together. Set those rates to 0 (--dropout 0)."


class Prepared(NamedTuple):
    tokens: Pass
    targets: Tensor
    """What each of the positions `reads` must predict."""
    reads: Tensor
    width: int
    """The last columns of the model's outputs, which `reads` indexes."""
    total: int
    """The targets of the rows."""
    repeats: Tensor | None = None
    """How many rows have each of `targets`, if some have one in common."""


class Tree(NamedTuple):
    """A share's collated `batches` as the passes of their prefix tree."""

    batches: list[Any]
    group_sizes: list[int]
    cuts: list[Cut]
    passes: list[Prepared]
    places: Tensor
    """Where each target of the batches is among those of all passes."""


def allowed_paths(fast: bool | Collection[str]) -> frozenset[str]:
    allowed = frozenset(PATHS if fast else ()) if isinstance(fast, bool) else frozenset(fast)
    if not allowed <= PATHS.keys():
        raise ValueError(f"fast must be True, False or a set of names out of {sorted(PATHS)}, not {fast!r}.")
    return allowed


class Runner:
    """`sample` has some rows like those to come, and `options` are for each call of the model."""

    def __init__(self, context: ModelContext, allowed: frozenset[str], sample: Any, options: Mapping[str, Any]) -> None:
        self._accepted, self._options = signature(context.model)[0], options
        allowed = allowed if context.fast else frozenset()
        configs = (
            getattr(x, "active_peft_config", None) for x in context.model.modules() if "prompt_encoder" in x._modules
        )
        self._prompted = any(
            x and x.peft_type in ("PROMPT_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING") for x in configs
        )
        self._noisy, self._skips = (noise.watch(context.model, words) for words in (noise.ANY, noise.FOR_A_ROW))

        off = dict.fromkeys(PATHS.keys() - allowed, "fast= leaves it out" if allowed else "fast=False")
        if sample is not None and (reason := read(padded_right(sample), self._accepted).irregular()):
            off = dict.fromkeys(["trim", "pack"], reason) | off
        self._choice = Choice(context, lambda *call: self._call(*call)[0], PATHS.keys() - off)
        self._on, off = self._choice.on, off | self._choice.off
        self.optimizations = {name: off.get(name, "on") for name in PATHS}

        costs: dict[str, list[str]] = {}
        lost = (allowed & off.keys()) - ({"share"} if "pack" in off else set())
        for name in (name for name in _COSTS if name in lost):
            costs.setdefault(off[name], []).append(_COSTS[name])
        if said := [f"{' and '.join(effects)}, because {reason}" for reason, effects in costs.items()]:
            notice(f"This model {'; and it '.join(said)}. That costs time or memory, not accuracy.")

    def spec(self, prepare: Callable[[Any], Any], link: Callable[[Tree], list[TreePass]], ties_rows: bool) -> InputSpec:
        """`link` prepares the passes of a tree. `ties_rows` says that the loss is not a sum of a term for each row."""
        trees = {why: partial(self._shared, link, why) for why in ("", _SKIPS, _NOISY)}

        def sharing() -> Callable[[list[Any]], Shared | None] | None:
            obstacle = _SKIPS if self._skips() else _NOISY if ties_rows and self._noisy() else ""
            return trees[obstacle] if "share" in self._on else None

        return InputSpec(
            "packed" if "pack" in self._on else "trimmed" if "trim" in self._on else "kept",
            prepare,
            sharing=sharing,
            after_collate=padded_right,
            reads_padding=self._reads_padding,
            alone=self._choice.reads_padding,
            mixes_rows=self._choice.mixes_rows,
        )

    def targets(self, batch: Any) -> Tensor:
        """Those of a collated batch, in the order in which its passes have them."""
        return self._targets(batch, read(batch, self._accepted))

    def prepare(self, batch: Any) -> Prepared:
        tokens = read(batch, self._accepted)
        micro, targets = Pass.of(tokens.inputs, tokens.mask, tokens.targets != IGNORE), self._targets(batch, tokens)
        if self._on.keys() & {"trim", "pack"} and tokens.mask.any():
            if reason := tokens.irregular():
                notice(f"Some passes keep their padding, and may exceed micro_tokens, because {reason}.", once=True)
            else:
                micro = passes.prepare(self._on, micro)
        reads, width = micro.reads, micro.width
        if self._prompted and (first := first_labels(batch)) is not None:
            # One column more, in which the tuned prompt's last token predicts the row's first.
            starts = (first != IGNORE).nonzero()[:, 0] * (width + 1)
            reads, width = torch.cat([reads + reads // width + 1, starts]), width + 1
        return Prepared(micro, targets, reads, width, len(targets))

    def run(
        self,
        model: nn.Module,
        micro: Prepared,
        earlier: Sequence[Carrying],
        *,
        summed: bool = False,
        temperature: float = 1.0,
        observe: Callable[[Tensor, Tensor], None] | None = None,
    ) -> tuple[Tensor, Any, State]:
        """The targets' log-probabilities, the model's output, and what later passes of a tree need of this one.

        `earlier` begins with the pass's ancestors. `summed` and `observe` are those of `Head`.
        """
        tokens, targets, reads, width, _, repeats = micro
        layout = tokens.pack and tokens.pack.layout
        carry = Carry([value.state for value in earlier[: len(layout.reads)]] if layout else [])
        swaps = passes.apply(self._on, tokens.carrying(carry) if layout and (layout.reads or layout.forks) else tokens)
        call = partial(self._call, model, tokens.inputs)
        with rewritten(model, swaps) if swaps else nullcontext():
            if isinstance(head := self._on.get("head"), Head):
                cooled = () if temperature == 1 else (lambda logits: logits / temperature,)
                head = replace(head, steps=(*head.steps, *cooled), observe=observe)
                logprobs, output = head.logprobs(call, width, reads, targets, summed=summed, repeats=repeats)
            else:
                logits, output = call()
                logits = passes.select(logits, width, reads)
                logprobs = log_probabilities(
                    logits if temperature == 1 else logits.float() / temperature, targets, observe
                )
        return logprobs, output, carry.close()

    def _shared(self, link: Callable[[Tree], list[TreePass]], obstacle: str, batches: list[Any]) -> Shared | None:
        share, each = self._on["share"], [read(batch, self._accepted) for batch in batches]
        assert isinstance(share, Share)
        if any(tokens.irregular() or not packing(self._on).takes(tokens.inputs, tokens.mask) for tokens in each):
            return None
        rows = [Pass.of(tokens.inputs, tokens.mask, tokens.targets != IGNORE) for tokens in each]
        tree = share.tree(rows)
        if obstacle and tree.prefixes.worthwhile:
            notice(f"Rows that begin alike each run all their tokens, because {obstacle}", once=True)
        if obstacle == _SKIPS:
            return None
        tree = share.tree(rows, share=False) if obstacle else tree

        def prepare(cuts: list[Cut], group_sizes: list[int]) -> list[TreePass]:
            found, places = tree.passes(cuts, torch.cat(list(map(self._targets, batches, each))))
            prepared = []
            for micro, targets, counts in found:
                repeats = counts if (total := int(counts.sum())) > len(counts) else None
                prepared.append(
                    Prepared(passes.prepare(self._on, micro), targets, micro.reads, micro.width, total, repeats)
                )
            return link(Tree(batches, group_sizes, cuts, prepared, places))

        return Shared(tree.prefixes, *share.token_bytes, prepare)

    def _targets(self, batch: Any, tokens: Tokens) -> Tensor:
        first = first_labels(batch) if self._prompted else None
        targets = tokens.targets.flatten() if first is None else torch.cat([tokens.targets.flatten(), first])
        if ((targets := targets[targets != IGNORE]) < 0).any():  # A compiled kernel would count it from the end.
            raise ValueError(f"A label is negative. Only {IGNORE} marks a position without a target.")
        return targets

    def _reads_padding(self, batch: Any) -> str | None:
        mask, labels = batch.get("attention_mask"), batch.get("shift_labels", batch.get("labels"))
        if mask is None or mask.shape != batch["input_ids"].shape:
            return None
        if labels is not None and (labels[mask == 0] != IGNORE).any():
            return f"Some padding has labels, which count as targets. Set them to {IGNORE}."
        return None

    def _call(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        output = model(**inputs, **self._options)
        return output if isinstance(output, Tensor) else output["logits"], output
