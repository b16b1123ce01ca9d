"""Next-token cross-entropy for Hugging Face causal language models, with or without PEFT."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wholebatch.batching.input_spec import InputSpec
from wholebatch.errors import notice
from wholebatch.fast import noise, passes
from wholebatch.fast.head import Head, log_probabilities
from wholebatch.fast.passes import Pass
from wholebatch.fast.patch import rewritten
from wholebatch.fast.paths import PATHS, Choice
from wholebatch.losses.balance import LoadBalancingLoss
from wholebatch.losses.own_loss import own_loss, require_plain_loss, signature
from wholebatch.losses.tokens import IGNORE, first_labels, padded_right, read
from wholebatch.objectives import Mean, ModelContext, Objective, Summed

_COSTS = {"trim": "keeps all padding", "pack": "runs padded rows", "head": "computes full logits"}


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
        if not (balance := runner.balance):
            return Mean(lambda *call: runner.run(*call)[0], lambda micro: len(micro.targets), finite=True, **common)

        def total(model: nn.Module, micro: _Prepared) -> dict[str, Any]:
            loss, output = runner.run(model, micro)
            sums = {"loss": loss, "targets": len(micro.targets), "tokens": len(micro.tokens.attended)}
            return sums | balance.sums(output, micro.tokens)

        def loss(model: nn.Module, sums: Mapping[str, Any]) -> dict[str, Tensor]:
            return {"loss": sums["loss"] / sums["targets"], "balance": balance.loss(sums)}

        def count(sums: Mapping[str, Any]) -> dict[str, int]:
            return {"loss": sums["targets"], "balance": sums["tokens"] if sums["targets"] else 0}

        return Summed(total, loss, count, weights={"balance": balance.coefficient}, **common)


class _Prepared(NamedTuple):
    tokens: Pass
    targets: Tensor
    """What each of the positions `reads` must predict."""
    reads: Tensor
    width: int
    """The last columns of the model's outputs, which `reads` indexes."""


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
        if sample is not None and (reason := read(sample, self._accepted).irregular()):
            off = dict.fromkeys(["trim", "pack"], reason) | off
        self._choice = Choice(context, lambda *call: self._call(*call)[0], PATHS.keys() - off)
        self._on, off = self._choice.on, off | self._choice.off
        self.optimizations = {name: off.get(name, "on") for name in PATHS}

        costs: dict[str, list[str]] = {}
        for name in (name for name in _COSTS if name in allowed and name in off):
            costs.setdefault(off[name], []).append(_COSTS[name])
        if said := [f"{' and '.join(effects)}, because {reason}" for reason, effects in costs.items()]:
            notice(f"This model {'; and it '.join(said)}. That costs time or memory, not accuracy.")

        noisy, sharing = noise.watch(context.model), partial(self._prepare, share=True)
        self.spec = InputSpec(
            "packed" if "pack" in self._on else "trimmed" if "trim" in self._on else "kept",
            self._prepare,
            sharing=lambda: sharing if "share" in self._on and not noisy() else None,
            width=lambda micro: micro.tokens.inputs["input_ids"].numel(),
            after_collate=padded_right,
            reads_padding=self._reads_padding,
            mixes_rows=self._choice.mixes_rows,
        )

    def run(self, model: nn.Module, micro: _Prepared) -> tuple[Tensor, Any]:
        """The summed cross-entropy of a pass, and the model's output."""
        tokens, targets, reads, width = micro
        swaps, call = passes.apply(self._on, tokens), partial(self._call, model, tokens.inputs)
        with rewritten(model, swaps) if swaps else nullcontext():
            if isinstance(head := self._on.get("head"), Head):
                logprobs, output = head.logprobs(call, width, reads, targets, summed=True)
            else:
                logits, output = call()
                logprobs = log_probabilities(passes.select(logits, width, reads), targets)
        return -logprobs.sum(), output

    def _prepare(self, batch: Any, share: bool = False) -> _Prepared:
        tokens = read(batch, self._accepted)
        targets = tokens.targets[wanted := tokens.targets != IGNORE]
        first = first_labels(batch) if self._prompted else None
        targets = targets if first is None else torch.cat([targets, first[first != IGNORE]])
        if (targets < 0).any():  # A compiled kernel would count it from the end of the vocabulary.
            raise ValueError(f"A label is negative. Only {IGNORE} marks a position without a target.")
        micro = Pass.of(tokens.inputs, tokens.mask, wanted)
        if self.spec.padding != "kept" and tokens.mask.any():
            if reason := tokens.irregular():
                notice(f"Some passes keep their padding, and may exceed micro_tokens, because {reason}.", once=True)
            else:
                micro = passes.prepare(self._on, micro, share)
        reads, width = micro.reads, micro.width
        if first is not None:  # One column more, in which the tuned prompt's last token predicts the row's first.
            starts = (first != IGNORE).nonzero()[:, 0] * (width + 1)
            reads, width = torch.cat([reads + reads // width + 1, starts]), width + 1
        return _Prepared(micro, targets, reads, width)

    def _reads_padding(self, batch: Any) -> str | None:
        mask, labels = batch.get("attention_mask"), batch.get("shift_labels", batch.get("labels"))
        if mask is None or mask.shape != batch["input_ids"].shape:
            return None
        if labels is not None and (labels[mask == 0] != IGNORE).any():
            return f"Some padding has labels, which count as targets. Set them to {IGNORE}."
        if self._choice.reads_padding and not mask.all():
            return "The model's outputs depend on how far a row is padded. With micro_rows=1 no row is."
        return None

    def _call(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        output = model(**inputs, **self._options)
        return output if isinstance(output, Tensor) else output["logits"], output
