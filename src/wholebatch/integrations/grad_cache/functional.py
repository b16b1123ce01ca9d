"""Gradient caching as decorators, for a loop that runs the passes itself."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.batching import pytree
from wholebatch.distributed.engine import without_autocast
from wholebatch.integrations.grad_cache._gather import gather_rows, warn_of_factor
from wholebatch.state import Snapshot, with_buffers

__all__ = ["cached", "cat_input_tensor", "gather_input_tensor"]


def cached(func: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
    """Make a call of a model return `(representations, closure)`, without keeping a graph.

    The representations are leaves. Once a loss has been differentiated, `closure(representations)` repeats the call
    with the same random numbers and autocast type, and sends their gradient into the model. A call that returns
    a tuple gives `(first, second, ..., closure)`, and the closure takes `(first, second, ...)`.
    """

    @wraps(func)
    def first_pass(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        models = [value for value in (*args, *kwargs.values()) if isinstance(value, nn.Module)]
        tensors = [*_tensors([args, kwargs]), *(parameter for model in models for parameter in model.parameters())]
        state = Snapshot({x.device for x in tensors}, [layer for model in models for layer in with_buffers(model)])
        with torch.no_grad():
            value = func(*args, **kwargs)
        torch.clear_autocast_cache()  # Weights that were cast without a graph would get no gradient.

        def closure(representations: Any) -> None:
            grads = [leaf.grad for leaf in _tensors(representations)]
            if all(grad is None for grad in grads):
                raise RuntimeError("The representations have no gradient. Call backward on the loss first.")
            with state.replay(), torch.enable_grad():
                pairs = zip(_tensors(func(*args, **kwargs)), grads, strict=True)
                if used := [(output, grad) for output, grad in pairs if output.requires_grad and grad is not None]:
                    with without_autocast(used[0][0].device):
                        torch.autograd.backward([output for output, _ in used], [grad for _, grad in used])

        leaves = pytree.rebuild(value, lambda _, leaf: _leaf(leaf) if isinstance(leaf, Tensor) else leaf)
        return (*leaves, closure) if isinstance(value, tuple | list) else (leaves, closure)

    return first_pass


def cat_input_tensor(func: Callable[..., Any]) -> Callable[..., Any]:
    """Make a loss function take a list of tensors wherever it takes a tensor, and join their rows."""

    def join(value: Any) -> Any:
        tensors = isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value)
        return torch.cat(value) if tensors else value

    return _with_arguments(func, join)


def gather_input_tensor(func: Callable[..., Any], axis: int = 0) -> Callable[..., Any]:
    """Make a loss function see each tensor argument joined with those of all processes. Scalars stay as they are."""
    return _with_arguments(func, lambda value: gather_rows(value, axis) if isinstance(value, Tensor) else value)


def _with_arguments(func: Callable[..., Any], change: Callable[[Any], Any]) -> Callable[..., Any]:
    @wraps(func)
    def changed(*args: Any, **kwargs: Any) -> Any:
        return warn_of_factor(func(*map(change, args), **{name: change(value) for name, value in kwargs.items()}))

    return changed


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.is_floating_point())


def _tensors(tree: Any) -> list[Tensor]:
    return list(pytree.tensors(tree).values())
