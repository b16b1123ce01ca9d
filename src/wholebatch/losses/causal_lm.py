"""Next-token cross-entropy for Hugging Face causal language models, with or without PEFT."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from wholebatch._errors import notice
from wholebatch.batching.input_spec import InputSpec
from wholebatch.fast import noise, tail
from wholebatch.fast.head import Head, log_probabilities, select
from wholebatch.fast.layers import REWRITES, Layers
from wholebatch.fast.packing import Pack, packable
from wholebatch.fast.patch import Unsupported, rewritten, trial
from wholebatch.fast.verify import Packing, Verifier, transformer
from wholebatch.losses._balance import LoadBalancingLoss, setting
from wholebatch.losses._tokens import IGNORE, Tokens, read
from wholebatch.objectives import Mean, ModelContext, Objective, Summed

PATHS = frozenset({"trim", "pack", "share", "attention", "tail", "head", *REWRITES})
_WORTH_SKIPPING = 0.95  # Where more of a pass is read, picking those positions costs as much as it saves.


def causal_lm(*, fast: bool | Collection[str] = True) -> Objective:
    """Cross-entropy of the next token, averaged over the targets of the global batch.

    Equals `model(**batch).loss` on the whole batch. Without `labels`, every attended token after the first is a
    target. Where `position_ids` restart inside a row, a new document begins. A mixture of experts with
    `output_router_logits` set adds the term `balance`, weighted by the model's own coefficient.

    `fast` is True, False, or the rewrites to allow, out of `trim`, `pack`, `share`, `attention`, `tail`, `head`,
    `lora`, `norm`, `rotary` and `gate`. Each is used only if it gives the model's own outputs in a trial.
    """
    allowed = (PATHS if fast else frozenset()) if isinstance(fast, bool) else frozenset(fast)
    if not allowed <= PATHS:
        raise ValueError(f"fast must be True, False or a set of names out of {sorted(PATHS)}, not {fast!r}.")
    return _CausalLM(allowed)


class _CausalLM(Objective):
    def __init__(self, allowed: frozenset[str]) -> None:
        self.allowed = allowed

    def bind(self, context: ModelContext) -> Mean | Summed:
        runner = _Runner(context, self.allowed if context.fast else frozenset())
        report = {name: "on" if name in runner.paths else runner.why_off for name in sorted(PATHS)}
        if not runner.coefficient:
            return Mean(runner.total, _targets, spec=runner.spec, finite=True, optimizations=report)
        # The balance loss multiplies two means over the global batch.
        weights = {"balance": runner.coefficient}
        return Summed(runner.sums, runner.balanced, _counts, weights=weights, spec=runner.spec, optimizations=report)


def _targets(micro: "_Pass") -> int:
    return len(micro.targets)


def _counts(sums: Mapping[str, Any]) -> dict[str, int]:
    return {"loss": sums["targets"], "balance": sums["tokens"] if sums["targets"] else 0}


class _Pass(NamedTuple):
    """A micro-batch as it will run. Positions index its (rows, width) inputs, flattened."""

    inputs: dict[str, Any]
    pack: Pack | None
    reads: Tensor
    """The position that predicts each of `targets`."""
    targets: Tensor
    kept: Tensor | None
    """The distinct `reads`, where the last block may skip the other positions."""
    attended: Tensor


class _Runner:
    """Prepares and runs passes by the rewrites that one model allows."""

    def __init__(self, probe: ModelContext, allowed: frozenset[str]) -> None:
        self.trim = False
        self.packing: Packing | None = None
        self.head: Head | None = None
        self.tail: nn.Module | None = None
        self.layers: Layers | None = None
        self.longest = math.inf
        self.noisy: Callable[[], bool] = noise.watch(probe.model)
        self.accepted, self.options = _signature(probe.model)
        self.coefficient = 0.0
        self.why_off = "it was not asked for, or does not suit this model and device"
        self.balance: LoadBalancingLoss | None = None

        sample = probe.sample("")
        with suppress(Unsupported):
            self._find_balance(probe, sample)
        if allowed:
            self._choose(probe, allowed, sample)

        padding: Literal["packed", "trimmed", "kept"] = "packed" if self.packing else "trimmed" if self.trim else "kept"
        sharing = partial(self.prepare, share=True) if self.packing and self.packing.share else None
        self.spec = InputSpec(
            padding,
            self.prepare,
            sharing=lambda: None if sharing is None or self.noisy() else sharing,
            width=lambda micro: micro.inputs["input_ids"].numel(),
        )
        used = {"trim": self.trim, "pack": self.packing, "head": self.head}
        used |= dict.fromkeys(self.layers.rewrites if self.layers else (), True)
        if self.packing:
            used |= {"share": self.packing.share, "attention": self.packing.kernels, "tail": self.tail is not None}
        self.paths = frozenset(name for name, on in used.items() if on)

    def prepare(self, micro: Any, share: bool = False) -> _Pass:
        tokens = read(micro, self.accepted)
        packed = None
        if self.packing and self.packing.absolute and tokens.shifted():
            notice(
                "Padding on the left shifts this model's positions, so a row's loss depends on the rows that it was "
                "collated with, and with Rows on the cut. Pad on the right, or give position_ids.",
                once=True,
            )
        if (self.packing or self.trim) and tokens.mask.any():
            if reason := tokens.irregular() or self._too_long(tokens):
                notice(f"Some passes keep their padding, and may exceed micro_tokens, because {reason}.", once=True)
            elif self.packing and packable(tokens.mask):
                packed = self.packing.pack(tokens.inputs | {"attention_mask": tokens.mask}, share=share)
            else:
                tokens = tokens.trimmed()

        wanted = tokens.targets != IGNORE
        if (tokens.targets[wanted] < 0).any():  # A compiled kernel would count it from the end of the vocabulary.
            raise ValueError(f"A label is negative. Only {IGNORE} marks a position without a target.")
        where = packed.where if packed else torch.arange(wanted.numel(), device=wanted.device).view_as(wanted)
        inputs, reads = packed.inputs if packed else tokens.inputs, where[wanted]
        kept = reads.unique() if packed and self.tail is not None and len(reads) else None
        if packed and kept is not None and len(kept) > _WORTH_SKIPPING * packed.size:
            kept = None
        return _Pass(inputs, packed, reads, tokens.targets[wanted], kept, where[tokens.mask])

    def run(self, model: nn.Module, micro: _Pass) -> tuple[Tensor, Any]:
        """The summed cross-entropy of a pass, and the model's output."""
        swaps = self.layers.swaps() if self.layers else []
        if self.packing and micro.pack:
            swaps += self.packing.swaps(micro.pack)
        if self.tail is not None and micro.kept is not None:
            swaps += tail.swaps(self.tail, micro.kept, swaps)
        width, routed = micro.inputs["input_ids"].shape[1], bool(self.coefficient)
        with rewritten(model, swaps, keep_graph=routed) if swaps or routed else nullcontext():
            if self.head:
                call = partial(self._call, model, micro.inputs)
                logprobs, output = self.head.logprobs(call, width, micro.reads, micro.targets, summed=True)
                return -logprobs.sum(), output
            logits, output = self._call(model, micro.inputs)
        return -log_probabilities(select(logits, width, micro.reads), micro.targets).sum(), output

    def total(self, model: nn.Module, micro: _Pass) -> Tensor:
        return self.run(model, micro)[0]

    def sums(self, model: nn.Module, micro: _Pass) -> dict[str, Any]:
        total, output = self.run(model, micro)
        sums = {"loss": total, "targets": len(micro.targets), "tokens": len(micro.attended)}
        if self.balance:
            return sums | self.balance.sums(output.router_logits, micro.inputs["input_ids"].shape, micro.attended)
        return sums | {"own": output.aux_loss.nan_to_num() * len(micro.attended)}

    def balanced(self, model: nn.Module, sums: Mapping[str, Any]) -> dict[str, Tensor]:
        term = self.balance.loss(sums["routed"], sums["probability"]) if self.balance else sums["own"] / sums["tokens"]
        return {"loss": sums["loss"] / sums["targets"], "balance": term}

    def _too_long(self, tokens: Tokens) -> str | None:
        positions = tokens.inputs.get("position_ids")
        if (tokens.mask.shape[1] if positions is None else int(positions.max()) + 1) <= self.longest:
            return None
        return (
            f"beyond {self.longest} positions the model changes the rotary frequencies of every row in a pass. The "
            "result then depends on the cut, unless all rows are padded to one width and have no position_ids"
        )

    def _call(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        output = model(**inputs, **self.options)
        return output if isinstance(output, Tensor) else output["logits"], output

    def _logits(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        return self._call(model, inputs)[0][:, -inputs["input_ids"].shape[1] :]

    def _choose(self, probe: ModelContext, allowed: frozenset[str], sample: Any) -> None:
        # A balance loss that the model computes itself would count a shared token once.
        share = "share" in allowed and (self.balance is not None or not self.coefficient)
        refusals: list[str] = []

        @contextmanager
        def attempt(otherwise: str) -> Iterator[None]:
            try:
                with trial():
                    yield
            except Unsupported as reason:
                refusals.append(f"{otherwise}, because {reason}")

        with attempt("runs unchanged"):
            verifier = Verifier(probe, self._logits)
            if allowed & {"trim", "pack"}:
                with attempt("keeps all padding"):
                    if sample is not None and (reason := read(sample, self.accepted).irregular()):
                        raise Unsupported(reason)
                    self.longest = verifier.longest()
                    verifier.trimming()
                    self.trim = "trim" in allowed
                    if "pack" in allowed:
                        with attempt("runs padded rows"):
                            self.packing = verifier.packing(share=share, kernel="attention" in allowed)
            # Only some passes take it, and it moves the point at which a checkpoint's recomputation stops. Processes
            # would then gather different parameters.
            if "tail" in allowed and self.packing and not probe.lockstep:
                with suppress(Unsupported):
                    self.tail = verifier.last_block(self.packing)
            self.layers = Layers(verifier, allowed)
            refusals += self.layers.refusals
            if "head" in allowed:
                with attempt("computes full logits"):
                    self.head = self._traced_head(probe, verifier)
        if refusals:
            notice(f"This model {'; and it '.join(refusals)}. That costs time or memory, not accuracy.")

    def _traced_head(self, probe: ModelContext, verifier: Verifier) -> Head:
        def trace(model: nn.Module, inputs: dict[str, Tensor]) -> Head:
            module = verifier.core.get_output_embeddings()
            if module is None:
                raise Unsupported("it names no output layer")
            head = Head.trace(module, lambda: self._call(model, inputs)[0], lockstep=probe.lockstep)
            width, reads = inputs["input_ids"].shape[1], inputs["attention_mask"].flatten().nonzero()[:, 0]
            targets = inputs["input_ids"].flatten()[reads].roll(1)
            got, _ = head.logprobs(lambda: self._call(model, inputs), width, reads, targets)
            expected = log_probabilities(select(verifier.expected, width, reads), targets)
            if not math.isclose(got.sum(), expected.sum(), rel_tol=verifier.tolerance):
                raise Unsupported("its output layer does not treat each position alone")
            return head

        return probe.run(trace, verifier.inputs)

    def _find_balance(self, probe: ModelContext, sample: Any) -> None:
        core = transformer(probe.model)
        asked = sample.get("output_router_logits") if isinstance(sample, Mapping) else None
        if not (setting(core, "output_router_logits") if asked is None else asked):
            return
        self.coefficient = setting(core, "router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight") or 0.0
        if not self.coefficient:
            return
        self.options["output_router_logits"] = True
        verifier = Verifier(probe, self._logits)
        output = probe.run(lambda model, inputs: dict(self._call(model, inputs)[1]), verifier.inputs)
        if not isinstance(output.get("aux_loss"), Tensor):
            self.coefficient = 0.0
            return
        with suppress(Unsupported), trial():
            balance = LoadBalancingLoss(setting(core, "num_experts_per_tok", "moe_topk", "top_k"))
            sums = balance.sums(output["router_logits"], verifier.mask.shape, verifier.mask.flatten().nonzero()[:, 0])
            if math.isclose(balance.loss(**sums), output["aux_loss"], rel_tol=1e-5):
                self.balance = balance
        if not self.balance:
            notice(
                "This model's balance loss is not the usual one, so it is averaged over passes by their tokens. "
                "That term depends on how the batch is cut."
            )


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
