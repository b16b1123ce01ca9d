"""Next-token cross-entropy for Hugging Face causal language models, with or without PEFT."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch._errors import notice
from wholebatch.batching.columns import Columns, concat
from wholebatch.batching.input_spec import InputSpec
from wholebatch.fast import noise, passes
from wholebatch.fast.head import Head, log_probabilities
from wholebatch.fast.passes import Pass
from wholebatch.fast.patch import rewritten
from wholebatch.fast.paths import PATHS, Choice
from wholebatch.fast.rows import Packing
from wholebatch.losses.balance import LoadBalancingLoss
from wholebatch.losses.tokens import IGNORE, Tokens, read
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
    model's own coefficient.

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
        self._allowed, self.reference = allowed, _own_loss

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
    """What each of the positions `tokens.reads` must predict."""


class _Runner:
    """Prepares and runs passes on the fast paths that one model allows."""

    def __init__(self, context: ModelContext, allowed: frozenset[str]) -> None:
        self._accepted, self._options = _signature(context.model)
        sample = context.sample("")
        self.balance = LoadBalancingLoss.of(context, sample, self._options)
        self._options |= {"output_router_logits": True} if self.balance else {}

        off = dict.fromkeys(PATHS.keys() - allowed, "fast= leaves it out" if allowed else "fast=False")
        if sample is not None and (reason := read(sample, self._accepted).irregular()):
            off = dict.fromkeys(["trim", "pack"], reason) | off
        if self.balance and not self.balance.top:
            off.setdefault("share", "its own balance loss would count a shared token once")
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
        )

    def run(self, model: nn.Module, micro: _Prepared) -> tuple[Tensor, Any]:
        """The summed cross-entropy of a pass, and the model's output."""
        tokens, targets = micro
        swaps, call = passes.apply(self._on, tokens), partial(self._call, model, tokens.inputs)
        with rewritten(model, swaps, keep_graph=bool(self.balance)) if swaps or self.balance else nullcontext():
            if isinstance(head := self._on.get("head"), Head):
                logprobs, output = head.logprobs(call, tokens.width, tokens.reads, targets, summed=True)
            else:
                logits, output = call()
                logprobs = log_probabilities(passes.select(logits, tokens.width, tokens.reads), targets)
        return -logprobs.sum(), output

    def _prepare(self, batch: Any, share: bool = False) -> _Prepared:
        tokens = read(batch, self._accepted)
        targets = tokens.targets[wanted := tokens.targets != IGNORE]
        if (targets < 0).any():  # A compiled kernel would count it from the end of the vocabulary.
            raise ValueError(f"A label is negative. Only {IGNORE} marks a position without a target.")
        if isinstance(packing := self._on.get("pack"), Packing) and packing.absolute and tokens.shifted():
            notice(
                "Padding on the left shifts this model's positions, so a row's loss depends on the rows that it was "
                "collated with, and with Rows on the cut. Pad on the right, or give position_ids.",
                once=True,
            )
        micro = Pass.of(tokens.inputs, tokens.mask, wanted)
        if self.spec.padding != "kept" and tokens.mask.any():
            if reason := tokens.irregular() or self._too_long(tokens):
                notice(f"Some passes keep their padding, and may exceed micro_tokens, because {reason}.", once=True)
            else:
                micro = passes.prepare(self._on, micro, share)
        return _Prepared(micro, targets)

    def _too_long(self, tokens: Tokens) -> str | None:
        positions, longest = tokens.inputs.get("position_ids"), self._choice.longest
        if (tokens.mask.shape[1] if positions is None else int(positions.max()) + 1) <= longest:
            return None
        return (
            f"beyond {longest} positions the model changes the rotary frequencies of every row in a pass. The "
            "result then depends on the cut, unless all rows are padded to one width and have no position_ids"
        )

    def _call(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        output = model(**inputs, **self._options)
        return output if isinstance(output, Tensor) else output["logits"], output


def _own_loss(model: nn.Module, batches: Sequence[Any]) -> Tensor | float:
    """`model(**batch).loss` on all the batches as one, or the logits' cross-entropy where labels cannot say it."""
    accepted, options = _signature(model)
    parts = []
    for batch in batches:
        tokens = read(batch, accepted)
        inputs = {"attention_mask": tokens.mask.long()} | tokens.inputs if len(batches) > 1 else tokens.inputs
        labels = F.pad(tokens.targets, (1, 0), value=IGNORE)
        if batch.keys() & {"labels", "shift_labels", "position_ids"} == {"labels"}:
            labels = batch["labels"]
        parts.append(Columns.of(inputs | {"labels": labels - IGNORE}))  # Joining pads with zeros.
    inputs = concat(parts).tree
    width = inputs["input_ids"].shape[1]
    labels = F.pad(inputs.pop("labels") + IGNORE, (0, 1), value=IGNORE)[:, : width + 1]
    if (labels[:, 1:] == IGNORE).all():
        return 0.0
    if (routed := batches[0].get("output_router_logits")) is not None:
        options |= {"output_router_logits": routed}
    if "labels" in (accepted or ()) and (labels[:, -1] == IGNORE).all():
        return model(**inputs, labels=labels[:, :-1].contiguous(), **options)["loss"]
    output = model(**inputs, **options)
    logits = (output if isinstance(output, Tensor) else output["logits"])[:, -width:]
    return F.cross_entropy(logits.flatten(0, 1).double(), labels[:, 1:].flatten().to(logits.device))


def _signature(model: nn.Module) -> tuple[frozenset[str] | None, dict[str, Any]]:
    """The batch keys that `model` reads, or None for any, and the options of a training call."""
    own = inspect.signature(model.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())
    inner = [module for module in model.modules() if hasattr(module, "get_output_embeddings")]
    if not inner or not takes_any:
        return None if takes_any else frozenset(own), {"use_cache": False} if "use_cache" in own else {}
    names = {name for module in inner for name in inspect.signature(module.forward).parameters}
    names |= {*own, *getattr(model, "special_peft_forward_args", ())}
    return frozenset(names), {"use_cache": False, "return_dict": True}
