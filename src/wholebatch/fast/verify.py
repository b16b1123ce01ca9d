"""Trials of a rewrite against the model's own forward, on a few rows of made-up tokens."""

import copy
import inspect
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch._patch import Swap, swapped
from wholebatch.fast import attention, tail
from wholebatch.fast.packing import Pack, pack
from wholebatch.fast.patch import Unsupported, trial
from wholebatch.fast.precision import tolerance
from wholebatch.objectives import ModelContext

Forward = Callable[[Any, dict[str, Tensor]], Tensor]
"""`forward(model, inputs)`: an output of shape (rows, tokens, features)."""

# (first column, length): a full row, a short one, one that attends in the first one's group, and a left-padded one.
_SPANS = ((0, 12), (0, 5), (0, 10), (5, 7))
_COMMON = 4  # rows 0 and 2 begin with this many equal tokens

# These depend on the rest of the packed row, but only after thousands of tokens or after particular ones.
_UNSEEN = ("attn_temperature_tuning", "alora_invocation_tokens", "token_dropout")


@dataclass(frozen=True)
class Packing:
    """A way of packing that gives this model's own outputs."""

    configs: list[Any]
    first_position: int | None = None
    share: bool = False
    kernels: attention.Kernels | None = None
    absolute: bool = False
    """Without `position_ids`, padding on the left changes the model's outputs."""

    def pack(self, inputs: Mapping[str, Tensor], *, share: bool = True) -> Pack:
        return pack(inputs, first_position=self.first_position, share=share and self.share)

    def swaps(self, packed: Pack) -> list[Swap]:
        """Run the model on `packed.inputs` inside `rewritten(model, swaps)`."""
        return attention.swaps(self.configs, packed, self.kernels)


def transformer(model: nn.Module) -> Any:
    """The outermost transformers model in a module tree."""
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            return module
    raise Unsupported("it is not a transformers model")


class Verifier:
    """Holds made-up rows and the model's own outputs for them. Its checks raise `Unsupported`."""

    def __init__(self, probe: ModelContext, forward: Forward, part: nn.Module | None = None) -> None:
        """`part` is the module that `forward` runs, if that is not the whole model."""
        self.probe, self.forward, self.model = probe, forward, probe.model if part is None else part
        self.core = transformer(self.model)
        self.tolerance = 0.0

        # From inside the call, where a wrapper may have switched to mixed precision.
        def measure(module: nn.Module, args: Any, embeddings: Tensor) -> None:
            self.tolerance = tolerance(self.model)

        with trial(), self.core.get_input_embeddings().register_forward_hook(measure):
            config = self.core.config.get_text_config()
            pad = getattr(config, "pad_token_id", None) or 0
            starts, lengths = torch.tensor(_SPANS).T[..., None]
            columns = torch.arange(int(lengths.max()))
            self.mask = (starts <= columns) & (columns < starts + lengths)
            # Special tokens sit at either end of a vocabulary.
            low, high = config.vocab_size // 4, config.vocab_size // 2 + 1
            ids = torch.randint(low, high, self.mask.shape, generator=torch.Generator().manual_seed(0))
            ids[2, :_COMMON] = ids[0, :_COMMON]
            fill = pad if 0 <= pad < config.vocab_size else 0
            self.inputs = {"input_ids": ids.where(self.mask, fill), "attention_mask": self.mask.long()}
            self.expected = probe.run(forward, self.inputs)

    def error(self, output: Tensor, rows: slice = slice(None)) -> float:
        """The largest relative distance of one of `rows` from the model's own output, at its attended positions."""
        width = output.shape[1]
        mask = self.mask[rows, :width, None]
        got, expected = (values.cpu().double().where(mask, 0) for values in (output, self.expected[rows, :width]))
        errors = (got - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        return float(errors.nan_to_num(math.inf).max())

    def compare(self, output: Tensor, rows: slice = slice(None)) -> None:
        """Require that `output` equals the model's own up to rounding."""
        if (error := self.error(output, rows)) > self.tolerance:
            raise Unsupported(f"its outputs would change by {error:.1e} of their size")

    def trimming(self) -> None:
        """Require that padding on the right has no effect."""
        width = _SPANS[2][1]
        with trial():
            inputs = {key: value[1:3, :width] for key, value in self.inputs.items()}
            self.compare(self.probe.run(self.forward, inputs), slice(1, 3))

    def packing(self, *, share: bool = False, kernel: bool = False) -> Packing:
        """The packing that suits the model, with `share` and `kernel` where they are wanted and right too."""
        packing = Packing(attention.configs(self.model))
        adapters = getattr(self.core, "peft_config", {}).values()
        for setting in _UNSEEN:
            if any(getattr(config, setting, None) for config in (*packing.configs, *adapters)):
                raise Unsupported(f"it uses {setting}")
        with trial():
            self._isolation(packing)
            packing = self._positions(packing)
        if share:
            with suppress(Unsupported):
                packing = self._same(replace(packing, share=True))
        if kernel:
            with suppress(Unsupported):
                faster = self._same(replace(packing, kernels=(kernels := attention.Kernels())))
                packing = faster if kernels.used else packing
        return packing

    def last_block(self, packing: Packing) -> nn.Module:
        """The block after which no token sees another: NaN from it at every other token spoils none of the rest."""
        block, packed = tail.find(self.core), packing.pack(self.inputs)
        kept = torch.arange(0, packed.size, 2)
        read = torch.isin(packed.where, kept)[..., None]
        with trial(), swapped(tail.swaps(block, kept, fill=math.nan)):
            self.compare(self._packed(packing).cpu().where(read, self.expected.cpu()))
        return block

    def longest(self) -> float:
        """The most positions that a pass may span before they change the rotary frequencies of all its tokens."""
        calls: dict[nn.Module, list[inspect.BoundArguments]] = {}

        def record(module: nn.Module, args: Any, kwargs: Any) -> None:
            calls.setdefault(module, []).append(inspect.signature(module.forward).bind(*args, **kwargs))

        hooks = [
            module.register_forward_pre_hook(record, with_kwargs=True)
            for module in self.model.modules()
            if any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
            and "position_ids" in inspect.signature(module.forward).parameters
        ]
        with trial():
            try:
                self.probe.run(self.forward, self.inputs)
            finally:
                for hook in hooks:
                    hook.remove()
            return min((_stable(module, call) for module in calls for call in calls[module]), default=math.inf)

    def _packed(self, packing: Packing, **inputs: Tensor) -> Tensor:
        def run(model: nn.Module, packed: Pack) -> Tensor:
            with swapped(packing.swaps(packed)):
                return packed.unpack(self.forward(model, packed.inputs))

        return self.probe.run(run, packing.pack(self.inputs | inputs))

    def _same(self, packing: Packing) -> Packing:
        with trial():
            self.compare(self._packed(packing))
        return packing

    def _positions(self, packing: Packing) -> Packing:
        """Find how the model numbers its tokens. In half precision, a wrong numbering can be within the tolerance."""
        # Llama takes the column, OPT counts attended tokens, and RoBERTa starts that count after its padding index.
        offsets = (getattr(part, "padding_idx", None) for name, part in self.core.named_modules() if "position" in name)
        firsts = [None, 0, *(offset + 1 for offset in offsets if offset is not None)]
        rules = [replace(packing, first_position=first) for first in firsts]
        outputs = [self._packed(rule) for rule in rules]
        if torch.equal(outputs[0], self._packed(packing, position_ids=torch.zeros_like(self.inputs["input_ids"]))):
            raise Unsupported("it ignores position_ids")
        errors = [self.error(output) for output in outputs]
        best = next(rule for rule, error in enumerate(errors) if error <= 2 * min(errors) + 1e-5)
        self.compare(outputs[best])
        return replace(rules[best], absolute=best == 0 and errors[1] > self.tolerance)

    def _isolation(self, packing: Packing) -> None:
        """Fill one row with NaN. It crosses a leak of any weight, even 0, where a comparison would see rounding."""
        poisoned = packing.pack(self.inputs).where[1, : _SPANS[1][1]]

        def poison(module: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
            return embeddings.index_fill(1, poisoned.to(embeddings.device), math.nan)

        with self.core.get_input_embeddings().register_forward_hook(poison):
            spoiled = (self._packed(packing).isnan().any(-1).cpu() & self.mask).any(1).tolist()
        if not spoiled.pop(1):
            raise Unsupported("its rows cannot be shown to stay apart")
        if any(spoiled):
            raise Unsupported("its tokens meet outside attention, as in a convolution or a recurrence")


def _stable(rotary: nn.Module, call: inspect.BoundArguments) -> float:
    positions = call.arguments["position_ids"]

    def early(span: int) -> Tensor:
        moved = positions.clone()
        moved[..., -1] = span - 1
        call.arguments["position_ids"] = moved
        # On a copy, because dynamic kinds remember the longest pass that they have seen.
        output = copy.deepcopy(rotary)(*call.args, **call.kwargs)
        return (output[0] if isinstance(output, tuple) else output)[..., :-1, :]

    spans = range(positions.shape[-1], 2**24)
    short = early(spans[0])
    if torch.equal(early(spans[-1]), short):
        return math.inf
    return spans[bisect_left(spans, True, key=lambda span: not torch.equal(early(span), short)) - 1]
