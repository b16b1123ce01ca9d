"""Changes to a model that last for one call, and for that call's recomputation under gradient checkpointing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from wholebatch import _tree
from wholebatch._patch import Swap, swapped

# Where transformers' layers and torch's CheckpointWrapper keep their `checkpoint(function, *args)`.
_CHECKPOINTS = ("_gradient_checkpointing_func", "checkpoint_fn")


class Unsupported(Exception):
    """A rewrite would change what this model computes. The message says why."""


@contextmanager
def trial() -> Iterator[None]:
    """Inside, any failure of the model means that it does not support what is being tried."""
    try:
        yield
    except (Unsupported, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0][:160]
        raise Unsupported(f"a trial raised {type(error).__name__}: {reason}") from error


class Rewrite:
    """Faster stand-ins for some functions. One that returns `NotImplemented` leaves that call to the original."""

    def __init__(self, stand_ins: Sequence[Swap], needs: Any = None) -> None:
        """`needs` is a fused kernel without which the stand-ins gain nothing."""
        self._stand_ins, self._needs, self._ran = stand_ins, needs, False

    @property
    def used(self) -> bool:
        return self._ran and not (self._needs and self._needs.failed)

    def swaps(self) -> list[Swap]:
        """A layer whose `forward` someone else has replaced is left alone."""
        return [
            (owner, name, partial(self._call, stand_in, getattr(owner, name)))
            for owner, name, stand_in in self._stand_ins
            if not (name == "forward" and name in vars(owner))
        ]

    def _call(self, stand_in: Callable[..., Any], own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (result := stand_in(*args, **kwargs)) is NotImplemented:
            return own(*args, **kwargs)
        self._ran = True
        return result


def is_hooked(module: nn.Module) -> bool:
    """Whether anyone would miss a call of `module`. Engines that only follow the order of calls do not."""
    followers = ("wholebatch.distributed.",) if module._parameters else ("wholebatch.distributed.", "deepspeed.")
    tables = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    homes = (getattr(hook, "__module__", None) or "" for table in tables for hook in table.values())
    return "forward" in vars(module) or not all(home.startswith(followers) for home in homes)


@contextmanager
def rewritten(model: nn.Module, swaps: Sequence[Swap], *, keep_graph: bool = False) -> Iterator[None]:
    """`swapped`, and again whenever backward recomputes a layer that was checkpointed inside the block.

    Re-entrant checkpointing runs a layer without a graph, so what hooks collect there has no gradient.
    `keep_graph` uses the other kind instead.
    """

    def checkpoint_with_swaps(checkpoint: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with swapped(swaps):
                return layer(*args, **kwargs)

        if keep_graph and isinstance(checkpoint, partial) and checkpoint.keywords.get("use_reentrant"):
            kwargs["use_reentrant"] = False
        return checkpoint(run, *args, **kwargs)

    checkpoints = [
        (module, name, partial(checkpoint_with_swaps, vars(module)[name]))
        for module in _tree.modules(model)
        for name in _CHECKPOINTS
        if name in vars(module)
    ]
    with swapped([*swaps, *checkpoints]):
        yield
