"""Causal convolutions and the gated delta rule on a pack, as LFM2 and Qwen3.5 have them between their attention layers.

The pack is split wherever a branch leaves it. Each segment starts from the state in which its parent ended, in this
pass or an earlier one. Segments that are equally deep and similarly long go to the model's own function together.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, count, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch.batching import pytree
from wholebatch.fast.groups import similar
from wholebatch.fast.packing import Pack
from wholebatch.fast.patch import Unsupported
from wholebatch.swaps import Swap, swapped

_CONVOLUTION, _DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
_ROOT = -1

_Layer = Callable[..., tuple[Tensor, Callable[[int, int], Tensor]]]
"""`layer(states or None, *inputs)`, on rows padded with zeros: the outputs, and `state(row, length)` after a row."""


class _Segment(NamedTuple):
    """Its tokens are numbered as the pack's keys."""

    parent: int
    first: int
    length: int

    @property
    def last(self) -> int:
        return self.first + self.length - 1


def mixers(model: nn.Module) -> list[nn.Module]:
    """The layers that may call those functions."""
    convolving = (m for m in model.modules() if any(isinstance(child, nn.Conv1d) for child in m.children()))
    return [module for module in convolving if hasattr(_file(module), _CONVOLUTION)]


def swaps(mixers: Sequence[nn.Module], pack: Pack) -> list[Swap]:
    scan = _Scan(pack)
    return [(module, "forward", partial(_forward, scan, module, module.forward)) for module in mixers]


def _file(module: nn.Module) -> Any:
    return sys.modules.get(type(module).__module__)


def _forward(scan: "_Scan", module: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    file, run = _file(module), partial(scan.run, ((module, call) for call in count()))
    stand_ins: dict[str, Any] = {_CONVOLUTION: _convolve, _DELTA_RULE: _delta_rule}
    with swapped([(file, x, partial(f, run, getattr(file, x))) for x, f in stand_ins.items() if hasattr(file, x)]):
        return own(*args, **kwargs)


def _convolve(run: Any, own: Any, states: Tensor, weight: Tensor, /, *args: Any, **options: Any) -> Tensor:
    reach = (weight.shape[-1] - 1) * options.get("dilation", 1)

    def layer(before: Tensor | None, inputs: Tensor) -> Any:
        seen = F.pad(inputs, (0, 0, reach, 0)) if before is None else torch.cat([before.to(inputs.dtype), inputs], 1)
        return own(seen.mT, weight, *args, **options).mT[:, reach:], lambda row, end: seen[row, end : end + reach]

    return run(layer, states.mT).mT


def _delta_rule(run: Any, own: Any, *states: Tensor, g: Tensor, beta: Tensor, **options: Any) -> tuple[Tensor, None]:
    def layer(before: Tensor | None, *inputs: Tensor) -> Any:
        # Zeros neither decay the state nor write to it.
        given = {"g": inputs[-2], "beta": inputs[-1], "initial_state": before, "output_final_state": True}
        output, after = own(*inputs[:-2], **options | given)
        return output, lambda row, end: after[row]

    return run(layer, *states, g, beta), None


class _Scan:
    def __init__(self, pack: Pack) -> None:
        self._pack, self._layout = pack, pack.layout

    def run(self, names: Iterator[Hashable], layer: _Layer, *inputs: Tensor) -> Tensor:
        """Takes and returns (1, tokens, ...)."""
        if any(x.shape[:2] != (1, self._pack.size) for x in inputs):
            raise Unsupported("it convolves something other than its tokens")
        name, carry, (batches, homes) = next(names), self._pack.carry, self._batches
        parents = {segment.parent for segments, _ in batches for segment in segments}
        states, differentiable = {}, any(x.requires_grad for x in inputs)
        for parent in (parent for parent in parents if _ROOT < parent < self._layout.past):
            assert carry
            # A pass before the last that has one had it on another branch.
            states[parent] = carry.read((name, parent + 1), differentiable)[-1].to(inputs[0].device)
        padded, outputs = [torch.cat([x[0], torch.zeros_like(x[0, :1])]) for x in inputs], []
        for segments, slots in batches:
            before = None if segments[0].parent == _ROOT else torch.stack([states[x.parent] for x in segments])
            index = slots.to(padded[0].device).flatten()
            output, state = layer(before, *(x.index_select(0, index).unflatten(0, slots.shape) for x in padded))
            outputs.append(output.flatten(0, 1))
            for row, segment in enumerate(segments):
                if segment.last in parents or segment.last in self._forks:
                    states[segment.last] = state(row, segment.length)
        for token, depth in self._forks.items():
            assert carry
            carry.write((name, depth), states[token])
        return torch.cat(outputs).index_select(0, homes.to(outputs[0].device))[None]

    @cached_property
    def _forks(self) -> dict[int, int]:
        """The tokens from which later passes go on, each with the depth there."""
        layout = self._layout
        return {int(layout.keys[depth - 1 - layout.branches[-1].stop]): depth for depth in layout.forks}

    @cached_property
    def _batches(self) -> tuple[list[tuple[list[_Segment], Tensor]], Tensor]:
        """Segments that run together, with the token in each of their places; and each token's place among all."""
        layout, size = self._layout, self._pack.size
        firsts = [*accumulate((stop - start for start, stop in layout.branches), initial=layout.past)]
        offsets = accumulate((stop for _, stop in layout.branches), initial=0)
        before = layout.keys[
            [at + start - 1 for at, (start, _) in zip(offsets, layout.branches, strict=False)]
        ].tolist()
        parents = {x: y if start else _ROOT for x, y, (start, _) in zip(firsts, before, layout.branches, strict=False)}
        bounds = sorted({*firsts, *(token + 1 for token in (*parents.values(), *self._forks) if token >= layout.past)})
        depths, levels = {_ROOT: -1}, dict[int, list[_Segment]]()
        for first, end in pairwise(bounds):
            segment = _Segment(parents.get(first, first - 1), first, end - first)
            depths[segment.last] = depths.get(segment.parent, 0) + 1
            levels.setdefault(depths[segment.last], []).append(segment)
        batches = [
            [xs[at] for at in group] for _, xs in sorted(levels.items()) for group in similar([x.length for x in xs])
        ]
        slots = []
        for segments in batches:
            _, starts, lengths = torch.tensor(segments, device="cpu").T[..., None]
            columns = torch.arange(segments[0].length, device="cpu")
            slots.append((starts - layout.past + columns).where(columns < lengths, size))
        homes = torch.cat([x.flatten() for x in slots]).argsort()[:size]
        slots, homes = pytree.fresh((slots, homes), self._pack.inputs["input_ids"].device)
        return list(zip(batches, slots, strict=True)), homes
