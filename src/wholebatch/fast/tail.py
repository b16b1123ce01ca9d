"""The last layer's feed-forward block, run only at the positions that the loss reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from wholebatch.fast.passes import FastPath, On, Pass
from wholebatch.fast.patch import Unsupported
from wholebatch.fast.rows import packing
from wholebatch.fast.trial import Trial
from wholebatch.swaps import Swap

_WORTH_SKIPPING = 0.95  # Where more of a pass is read, picking those positions costs as much as it saves.


@dataclass(frozen=True)
class Tail(FastPath):
    block: nn.Module
    fill: float = 0.0
    """The block's result at the other positions."""

    @classmethod
    def verify(cls, trial: Trial, on: On) -> "Tail":
        """No token may see another's result of the block: NaN at the skipped positions must spoil none of the rest."""
        if trial.context.lockstep:
            # Only some passes take it, and it moves the point at which a checkpoint's recomputation stops.
            raise Unsupported("it is sharded, and processes would gather different parameters")
        blocks = [module for name, module in trial.core.named_modules() if name.endswith(".mlp")]
        if not blocks or any("expert" in name for name, _ in blocks[-1].named_modules()):
            raise Unsupported("it has no dense block named mlp")
        trial.require_outputs(trial.run({"pack": packing(on), "tail": cls(blocks[-1], math.nan)}))
        return cls(blocks[-1])

    def prepare(self, micro: Pass) -> Pass:
        reads = micro.reads.unique()
        worthwhile = micro.pack and 0 < len(reads) <= _WORTH_SKIPPING * micro.pack.size
        return micro._replace(distinct_reads=reads) if worthwhile else micro

    def apply(self, micro: Pass, earlier: list[Swap]) -> list[Swap]:
        if micro.distinct_reads is None:
            return []
        own = next((value for owner, _, value in earlier if owner is self.block), self.block.forward)
        return [(self.block, "forward", partial(self._forward, own, micro.distinct_reads))]

    def _forward(self, own: Callable[[Tensor], Tensor], reads: Tensor, states: Tensor) -> Tensor:
        result = own(states.index_select(1, reads.to(states.device)))
        whole = result.new_full((*states.shape[:2], *result.shape[2:]), self.fill)
        return whole.index_copy_(1, reads.to(result.device), result)
