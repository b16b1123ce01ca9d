"""The rows of a share as the passes of their prefix tree. It is index arithmetic, meant to run on the host."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from wholebatch.batching.tree import Cut, PrefixTree, as_rows
from wholebatch.fast.packing import Pack, attended
from wholebatch.fast.passes import Pass


class TokenTree:
    """Of `packable` padded batches. Tokens are one node if they and all before them have equal ids and positions."""

    def __init__(self, batches: Sequence[Pass], first_position: int | None, share: bool = True) -> None:
        masks = [batch.mask() for batch in batches]
        each = [
            attended(x.inputs | {"attention_mask": mask}, first_position)
            for x, mask in zip(batches, masks, strict=True)
        ]
        self._inputs = {key: torch.cat([inputs[key] for inputs in each]) for key in ("input_ids", "position_ids")}
        self._is_read = torch.cat([x.mask(x.reads)[mask] for x, mask in zip(batches, masks, strict=True)])
        tokens = self._inputs["input_ids"].long() + (self._inputs["position_ids"].long() << 32)
        self.prefixes = PrefixTree(as_rows(tokens, torch.cat([mask.sum(1) for mask in masks]).tolist()), share)

    def passes(self, cuts: Sequence[Cut], targets: Tensor) -> tuple[list[tuple[Pass, Tensor, Tensor]], Tensor]:
        """Each pass, with the target of each position that it reads, and how many rows have that target there.

        `targets` has a number of at least 0 for each position that the batches read. The second result says where each
        is among those of all passes.
        """
        nodes, size = self.prefixes.nodes(), self.prefixes.size
        inputs = {key: x.new_empty(size).scatter_(0, nodes, x) for key, x in self._inputs.items()}
        kinds, repeats = int(targets.max()) + 1 if len(targets) else 1, nodes.bincount()
        pairs, places, counts = (nodes[self._is_read] * kinds + targets).unique(return_inverse=True, return_counts=True)
        reads, targets = pairs // kinds, pairs % kinds
        firsts = [0, *accumulate(cut.tokens - cut.again for cut in cuts)]
        spans = pairwise(torch.searchsorted(reads, reads.new_tensor(firsts)).tolist())
        found, ancestors = [], nodes[:0]
        for cut, (first, end), (low, high) in zip(cuts, pairwise(firsts), spans, strict=True):
            own = torch.arange(first, end, device="cpu")
            pack = Pack.of({key: x[torch.cat([ancestors[: cut.again], own])] for key, x in inputs.items()}, cut)
            path = pack.layout.keys[-cut.branches[-1].stop :]
            ancestors = torch.cat([ancestors[: pack.layout.past + cut.again], own])[path]
            shift = cut.again - first
            micro = Pass(pack.inputs, own + shift, reads[low:high] + shift, pack, repeats=repeats[first:end])
            found.append((micro, targets[low:high], counts[low:high]))
        return found, places
