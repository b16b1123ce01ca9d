"""The last layer's feed-forward block, run only at the positions that the loss reads."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from wholebatch._patch import Swap
from wholebatch.fast.patch import Unsupported


def find(model: nn.Module) -> nn.Module:
    """The block that may be the last. Only a trial shows that no token sees another's result of it."""
    blocks = [module for name, module in model.named_modules() if name.endswith(".mlp")]
    if not blocks or any("expert" in name for name, _ in blocks[-1].named_modules()):
        raise Unsupported("it has no dense block named mlp")
    return blocks[-1]


def swaps(block: nn.Module, kept: Tensor, others: Sequence[Swap] = (), fill: float = 0.0) -> list[Swap]:
    """What makes `block`, as the `others` leave it, give `fill` for all but the distinct `kept` tokens of a pack."""
    own = next((value for owner, name, value in others if owner is block and name == "forward"), block.forward)
    return [(block, "forward", partial(_forward, own, kept, fill))]


def _forward(own: Callable[[Tensor], Tensor], kept: Tensor, fill: float, states: Tensor) -> Tensor:
    kept = kept.to(states.device)
    result = own(states.index_select(1, kept))
    return result.new_full((*states.shape[:2], *result.shape[2:]), fill).index_copy_(1, kept.to(result.device), result)
