"""Leaves that a loss reaches although the model does not hold them, such as a free temperature."""

from collections import Counter
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.graph import leaves_of, nodes_behind

_FIX = (
    "Make it a parameter of the model: several modules go in an nn.ModuleDict. If this step is not to train it, use "
    "it under torch.no_grad(), or call requires_grad_(False) on it."
)


def leaves_outside(loss: Tensor, inputs: Iterable[Tensor], own: Collection[int]) -> list[Tensor]:
    """The leaves behind `loss`, other than those behind its `inputs` and those whose id is in `own`."""
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    given = set(map(id, [*inputs, *leaves_of(nodes_behind(inputs))]))
    return [leaf for leaf in leaves_of(nodes_behind([loss])) if id(leaf) not in own and id(leaf) not in given]


def replicas_among(leaves: list[Tensor], comm: Communicator, split: bool) -> list[Tensor]:
    """Those of which every process has an equal copy, in one order. A `split` loss may have others, as its own data."""
    seen: Counter[tuple[torch.Size, str]] = Counter()
    named = {}
    for leaf in leaves:
        seen[kind := (leaf.shape, f"{leaf.detach().abs().sum(dtype=torch.float32):.5g}")] += 1
        named[*kind, seen[kind]] = leaf
    shared = set(named).intersection(*comm.all_gather_or_raise(list(named)))
    for name in named.keys() - shared:
        if not split or isinstance(named[name], nn.Parameter):
            raise ValueError(f"{_describe(named[name])}, and which differs between the processes. {_FIX}")
    return [named[name] for name in sorted(shared)]


class OutsideGuard:
    """Refuses a pass that trains such a leaf. No other process could tell which of its own leaves that is."""

    def __init__(self) -> None:
        self._reached = WeakIdKeyDictionary()

    def inspect(self, leaves: list[Tensor]) -> None:
        # A pass also makes leaves of its own, as checkpointing does. Those have rows, and no later pass reaches them.
        for leaf in leaves:
            if isinstance(leaf, nn.Parameter) or not leaf.ndim or (leaf.numel() and leaf in self._reached):
                raise ValueError(f"{_describe(leaf)}, so its gradient would be wrong. {_FIX}")
            self._reached[leaf] = None


def _describe(leaf: Tensor) -> str:
    return f"The loss depends on a tensor of shape {list(leaf.shape)} that needs a gradient, is not in the model"
