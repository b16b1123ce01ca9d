"""Fast paths that replace single layers. Each is compared with a copy of its layer that has random weights."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.fast.passes import FastPath, Pass
from wholebatch.fast.patch import Unsupported, as_unsupported
from wholebatch.fast.precision import compute_dtype, dtypes_of, random_like, require_same
from wholebatch.fast.trial import Trial
from wholebatch.swaps import Swap


@dataclass(frozen=True)
class Rewrite(FastPath):
    """Faster stand-ins, `stand_in(owner, *args)`. One that returns `NotImplemented` leaves a call to the original."""

    stand_ins: Sequence[Swap]

    def verified(self, trial: Trial, copy: Callable[[Any], Any] | None = None) -> "Rewrite":
        """Only the stand-ins that take their calls in the trial, and are right for each kind of call.

        They are compared inside the call, where a sharded layer is whole and the model's precision is in force.
        """
        faults: dict[Hashable, str] = {}
        taken: dict[int, list[str]] = {}
        originals = {id(owner): getattr(owner, name) for owner, name, _ in self.stand_ins}

        def compared(swap: Swap, owner: Any, *args: Any, **kwargs: Any) -> Any:
            if swap[2](owner, *args, **kwargs) is not NotImplemented:
                if (kind := _kind(owner, args)) not in faults:
                    faults[kind] = "it would change a layer's outputs or gradients"
                    with suppress(Unsupported), as_unsupported():
                        _compare(swap[2], originals[id(owner)], owner, args, copy or random_copy)
                        faults[kind] = ""
                taken.setdefault(id(owner), []).append(faults[kind])
            return NotImplemented

        if self.stand_ins:
            trial.run({"": Rewrite([(swap[0], swap[1], partial(compared, swap)) for swap in self.stand_ins])})
        if right := [swap for swap in self.stand_ins if id(swap[0]) in taken and not any(taken[id(swap[0])])]:
            return Rewrite(right)
        raise Unsupported(max(faults.values(), default="it has no layer of that form"))

    def apply(self, micro: Pass, earlier: list[Swap]) -> list[Swap]:
        """A layer whose `forward` someone else has replaced is left alone."""
        return [
            (owner, name, partial(_call, stand_in, owner, getattr(owner, name)))
            for owner, name, stand_in in self.stand_ins
            if not (name == "forward" and name in vars(owner))
        ]


def _call(stand_in: Callable[..., Any], owner: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (result := stand_in(owner, *args, **kwargs)) is NotImplemented:
        return own(*args, **kwargs)
    return result


def random_copy(module: nn.Module) -> Any:
    """A copy without hooks, whose trainable parameters are random. It shares everything else."""
    copy, generator = object.__new__(type(module)), torch.Generator().manual_seed(1)
    vars(copy).update(vars(module) | {name: table for name, table in vars(nn.Module()).items() if "hooks" in name})
    copy._modules = {name: None if child is None else random_copy(child) for name, child in module._modules.items()}
    copy._parameters = dict(module._parameters)
    for name, own in copy._parameters.items():
        if own is not None and own.requires_grad:
            copy._parameters[name] = nn.Parameter(random_like(own, generator) * own.shape[1:].numel() ** -0.5)
    return copy


def _kind(owner: Any, args: Sequence[Tensor]) -> Hashable:
    """Equal for the layers that one comparison speaks for."""
    tensors = [*args, *owner.parameters()] if isinstance(owner, nn.Module) else args
    kind: Any = type(owner) if isinstance(owner, nn.Module) else owner
    return kind, tuple((x.shape, x.dtype, x.device, x.requires_grad) for x in tensors)


def _compare(stand_in: Any, own: Any, owner: Any, args: Sequence[Tensor], copy: Callable[[Any], Any]) -> None:
    generator = torch.Generator().manual_seed(0)
    # Arguments of fewer dimensions, such as angles, have no gradient.
    args = [random_like(x, generator).requires_grad_(x.ndim == args[0].ndim) for x in args]
    tensors, dtypes = list(args), {compute_dtype(x) for x in args} | {x.dtype for x in args}
    if isinstance(owner, nn.Module):
        dtypes |= dtypes_of(owner)
        owner = copy(owner)
        own, tensors = partial(type(owner).forward, owner), [*args, *owner.parameters()]
    require_same(partial(stand_in, owner, *args), partial(own, *args), tensors, dtypes)
