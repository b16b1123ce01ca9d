"""Changes to a model that last for one call, and for that call's recomputation under gradient checkpointing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from wholebatch import module_tree
from wholebatch.invariance import CHECKPOINTS
from wholebatch.swaps import Swap, swapped


class Unsupported(Exception):
    """A fast path would change what this model computes. The message says why."""


@contextmanager
def as_unsupported() -> Iterator[None]:
    """Inside, any failure of the model means that it does not support what is being tried."""
    try:
        yield
    except (Unsupported, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0][:160]
        raise Unsupported(f"a trial raised {type(error).__name__}: {reason}") from error


def is_hooked(module: nn.Module, ignoring: tuple[str, ...] = ()) -> bool:
    """Whether a hook sees the calls of `module`, other than our own and those of the packages in `ignoring`."""
    everywhere = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    own = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    hooks = (getattr(hook, "func", hook) for table in (*own, *everywhere) for hook in table.values())
    harmless = ("wholebatch.", "torch.utils.module_tracker", *ignoring)
    return not all((getattr(hook, "__module__", None) or "").startswith(harmless) for hook in hooks)


@contextmanager
def rewritten(model: nn.Module, swaps: Sequence[Swap]) -> Iterator[None]:
    """`swapped`, and again whenever backward recomputes a layer that was checkpointed inside the block."""

    def checkpoint_with_swaps(checkpoint: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with swapped(swaps):
                return layer(*args, **kwargs)

        return checkpoint(run, *args, **kwargs)

    checkpoints = [
        (module, name, partial(checkpoint_with_swaps, vars(module)[name]))
        for module in module_tree.modules(model)
        for name in CHECKPOINTS
        if name in vars(module)
    ]
    with swapped([*swaps, *checkpoints]):
        yield
