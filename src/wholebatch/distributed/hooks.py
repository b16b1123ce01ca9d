"""The caller's hooks on parameters, such as a clamp or an optimizer in backward. They see a step's whole gradient."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wholebatch.swaps import swapped

_LARGE = -(2.0**12)


@contextmanager
def deferred_hooks(parameters: Iterable[Tensor], *, fire: bool = True) -> Iterator[None]:
    """No hook runs in the block. With `fire`, each then runs once, on the gradient that the block has added."""
    earlier = {p: p.grad for p in parameters if p._backward_hooks or p._post_accumulate_grad_hooks}
    # Autograd holds these tables, so they are emptied and not replaced.
    tables = [(t, dict(t)) for p in earlier for t in (p._backward_hooks, p._post_accumulate_grad_hooks) if t]
    for table, _ in tables:
        table.clear()
    for parameter in earlier:
        parameter.grad = None
    try:
        yield
        added = {parameter: parameter.grad for parameter in earlier if parameter.grad is not None}
    finally:
        for table, hooks in tables:
            table.update(hooks)
        for parameter, grad in earlier.items():
            parameter.grad = grad
    if fire and added:
        torch.autograd.backward(list(added), list(added.values()))


@contextmanager
def linear_hooks_only(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Where no process ever holds a whole gradient, a hook may watch or mask its parts, and is refused otherwise."""
    with ExitStack() as stack:
        for table in filter(None, (parameter._backward_hooks for parameter in parameters)):
            stack.enter_context(swapped([(table, key, partial(_linear, hook)) for key, hook in table.items()]))
        yield


def _linear(hook: Callable[[Tensor], Any], grad: Tensor) -> Tensor | None:
    version, probe = grad._version, torch.ones_like(grad)
    if (result := hook(grad)) is None and grad._version == version:
        return None
    small, large = (x if (y := hook(x)) is None else y for x in (probe.clone(), _LARGE * probe))
    if not torch.allclose(_LARGE * small, large, rtol=1e-2):
        raise ValueError(
            "A hook changes a parameter's gradient, but under DeepSpeed it would see only a part of it. Remove the "
            "hook and set gradient_clipping in DeepSpeed's config, or use FSDP2, where hooks see the whole gradient."
        )
    return result
