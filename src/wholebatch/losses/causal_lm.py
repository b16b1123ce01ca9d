"""Next-token cross-entropy for Hugging Face causal language models, with or without PEFT."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wholebatch.batching.input_spec import CARRIED, InputSpec
from wholebatch.batching.tree import Cut, Shared
from wholebatch.errors import notice
from wholebatch.fast import noise, passes
from wholebatch.fast.carry import Carry
from wholebatch.fast.head import Head, log_probabilities
from wholebatch.fast.passes import Pass
from wholebatch.fast.patch import rewritten
from wholebatch.fast.paths import PATHS, Choice
from wholebatch.fast.rows import Share, packing
from wholebatch.losses.balance import LoadBalancingLoss
from wholebatch.losses.own_loss import own_loss, require_plain_loss, signature
from wholebatch.losses.tokens import IGNORE, first_labels, padded_right, read
from wholebatch.objectives import Mean, ModelContext, Objective, Summed

_COSTS = {
    "trim": "keeps all padding",
    "pack": "runs padded rows",
    "share": "runs every row whole",
    "head": "computes full logits",
}
_SKIPS = "the model skips layers at random. Set its layerdrop or drop path rate to 0 (--dropout 0)."
_NOISY = "shared dropout or jitter would change the expected balance loss. Set those rates to 0 (--dropout 0)."


def causal_lm(*, fast: bool | Collection[str] = True) -> Objective:
    """Equals `model(**batch).loss` on the global batch: the next token's cross-entropy, averaged over all targets.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    >>> model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)), torch.randint(32, (6, 10))
    >>> step = wb.Step(model, wb.losses.causal_lm(), micro_rows=2)
    >>> loss = step.backward({"input_ids": ids, "labels": ids}).loss
    >>> abs(loss - model(input_ids=ids, labels=ids).loss.item()) < 1e-5
    True
    >>> step.optimizations["pack"], step.optimizations["lora"]
    ('on', 'it has no layer of that form')

    Without `labels`, every attended token after the first is a target. Where `position_ids` restart inside a row, a new
    document begins. A mixture of experts with `output_router_logits` set adds the term `balance`, weighted by the
    model's own coefficient. A model that adds anything else to its loss is refused.

    Args:
        fast: True, False, or the fast paths to allow, out of `trim`, `pack`, `share`, `attention`, `tail`, `head`,
            `lora`, `norm`, `rotary` and `gate`. Each is on only if it gives the model's own results in a trial.
    """
    allowed = frozenset(PATHS if fast else ()) if isinstance(fast, bool) else frozenset(fast)
    if not allowed <= PATHS.keys():
        raise ValueError(f"fast must be True, False or a set of names out of {sorted(PATHS)}, not {fast!r}.")
    return _CausalLM(allowed)


class _CausalLM(Objective):
    def __init__(self, allowed: frozenset[str]) -> None:
        self._allowed, self.reference = allowed, own_loss

    def bind(self, context: ModelContext) -> Mean | Summed:
        runner = _Runner(context, self._allowed if context.fast else frozenset())
        common: dict[str, Any] = {"spec": runner.spec, "optimizations": runner.optimizations}
        balance = runner.balance

        def total(model: nn.Module, micro: _Prepared, *earlier: Any) -> dict[str, Any]:
            sums, output = runner.run(model, micro, earlier)
            return sums | {"targets": micro.total} | balance.sums(output, micro.tokens) if balance else sums

        if not balance:
            return Mean(total, lambda micro: micro.total, finite=True, **common)

        def loss(model: nn.Module, sums: Mapping[str, Any]) -> dict[str, Tensor]:
            return {"loss": sums["loss"] / sums["targets"], "balance": balance.loss(sums)}

        def count(sums: Mapping[str, Any]) -> dict[str, int]:
            return {"loss": sums["targets"], "balance": int(sums["tokens"]) if sums["targets"] else 0}

        return Summed(total, loss, count, weights={"balance": balance.coefficient}, **common)


class _Prepared(NamedTuple):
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


class _Runner:
    """Prepares and runs passes on the fast paths that one model allows."""

    def __init__(self, context: ModelContext, allowed: frozenset[str]) -> None:
        self._accepted, self._options = signature(context.model)
        sample = context.sample("")
        self.balance = LoadBalancingLoss.of(context, sample, self._options)
        if self.balance or (isinstance(sample, Mapping) and sample.get("output_router_logits") is False):
            self._options |= {"output_router_logits": bool(self.balance)}
        require_plain_loss(context, sample, self._options, bool(self.balance))
        configs = (
            getattr(x, "active_peft_config", None) for x in context.model.modules() if "prompt_encoder" in x._modules
        )
        self._prompted = any(
            x and x.peft_type in ("PROMPT_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING") for x in configs
        )

        off = dict.fromkeys(PATHS.keys() - allowed, "fast= leaves it out" if allowed else "fast=False")
        if sample is not None and (reason := read(padded_right(sample), self._accepted).irregular()):
            off = dict.fromkeys(["trim", "pack"], reason) | off
        self._choice = Choice(context, lambda *call: self._call(*call)[0], PATHS.keys() - off)
        self._on, off = self._choice.on, off | self._choice.off
        self.optimizations = {name: off.get(name, "on") for name in PATHS}

        costs: dict[str, list[str]] = {}
        for name in (
            name for name in _COSTS if name in allowed and name in off and (name != "share" or "pack" in self._on)
        ):
            costs.setdefault(off[name], []).append(_COSTS[name])
        if said := [f"{' and '.join(effects)}, because {reason}" for reason, effects in costs.items()]:
            notice(f"This model {'; and it '.join(said)}. That costs time or memory, not accuracy.")

        noisy, skips = (noise.watch(context.model, words) for words in (noise.ANY, noise.FOR_A_ROW))
        trees = {why: partial(self._tree, why) for why in ("", _SKIPS, _NOISY)}

        def sharing() -> Callable[[list[Any]], Shared | None] | None:
            return (
                trees[_SKIPS if skips() else _NOISY if self.balance and noisy() else ""]
                if "share" in self._on
                else None
            )

        self.spec = InputSpec(
            "packed" if "pack" in self._on else "trimmed" if "trim" in self._on else "kept",
            self._prepare,
            sharing=sharing,
            after_collate=padded_right,
            reads_padding=self._reads_padding,
            alone=self._choice.reads_padding,
            mixes_rows=self._choice.mixes_rows,
        )

    def run(self, model: nn.Module, micro: _Prepared, earlier: Sequence[Any]) -> tuple[dict[str, Any], Any]:
        """The summed cross-entropy of a pass, with what it carries to later ones; and the model's output."""
        tokens, targets, reads, width, _, repeats = micro
        carry = Carry([value[CARRIED] for value in earlier])
        linked = tokens.pack and (earlier or tokens.pack.layout.forks)
        swaps = passes.apply(self._on, tokens.carrying(carry) if linked else tokens)
        call = partial(self._call, model, tokens.inputs)
        with rewritten(model, swaps) if swaps else nullcontext():
            if isinstance(head := self._on.get("head"), Head):
                logprobs, output = head.logprobs(call, width, reads, targets, summed=True, repeats=repeats)
            else:
                logits, output = call()
                logprobs = log_probabilities(passes.select(logits, width, reads), targets)
        loss = -(logprobs if repeats is None else logprobs * repeats.to(logprobs.device)).sum()
        return {"loss": loss, CARRIED: carry.close()} if linked else {"loss": loss}, output

    def _tree(self, obstacle: str, batches: list[Any]) -> Shared | None:
        share, each = self._on["share"], [read(batch, self._accepted) for batch in batches]
        assert isinstance(share, Share)
        if any(tokens.irregular() or not packing(self._on).takes(tokens.inputs, tokens.mask) for tokens in each):
            return None
        rows = [Pass.of(tokens.inputs, tokens.mask, tokens.targets != IGNORE) for tokens in each]
        tree = share.tree(rows)
        if obstacle and tree.prefixes.worthwhile:
            notice(
                f"Rows that begin alike do not share their work, and each runs all its tokens: {obstacle}", once=True
            )
        if obstacle == _SKIPS:
            return None
        tree = share.tree(rows, share=False) if obstacle else tree

        def prepare(cuts: list[Cut]) -> list[_Prepared]:
            targets = _checked(torch.cat([tokens.targets[tokens.targets != IGNORE] for tokens in each]))
            found = []
            for micro, own, repeats in tree.passes(cuts, targets):
                total, tokens = int(repeats.sum()), passes.prepare(self._on, micro)
                found.append(
                    _Prepared(tokens, own, micro.reads, micro.width, total, repeats if total > len(own) else None)
                )
            return found

        return Shared(tree.prefixes, *share.token_bytes, prepare)

    def _prepare(self, batch: Any) -> _Prepared:
        tokens = read(batch, self._accepted)
        targets = tokens.targets[wanted := tokens.targets != IGNORE]
        first = first_labels(batch) if self._prompted else None
        targets = _checked(targets if first is None else torch.cat([targets, first[first != IGNORE]]))
        micro = Pass.of(tokens.inputs, tokens.mask, wanted)
        if self.spec.padding != "kept" and tokens.mask.any():
            if reason := tokens.irregular():
                notice(f"Some passes keep their padding, and may exceed micro_tokens, because {reason}.", once=True)
            else:
                micro = passes.prepare(self._on, micro)
        reads, width = micro.reads, micro.width
        if first is not None:  # One column more, in which the tuned prompt's last token predicts the row's first.
            starts = (first != IGNORE).nonzero()[:, 0] * (width + 1)
            reads, width = torch.cat([reads + reads // width + 1, starts]), width + 1
        return _Prepared(micro, targets, reads, width, len(targets))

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


def _checked(targets: Tensor) -> Tensor:
    if (targets < 0).any():  # A compiled kernel would count it from the end of the vocabulary.
        raise ValueError(f"A label is negative. Only {IGNORE} marks a position without a target.")
    return targets
