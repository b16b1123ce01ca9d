"""What layers hand from one pass of a tree to later ones: keys and values, and the states of recurrent layers."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from wholebatch.fast.patch import Unsupported

Key = tuple[Hashable, str | int]
"""A layer, with "keys" or "values", or with the depth at which it had a state."""
State = Mapping[Key, Tensor]
Make = Callable[[Tensor], Tensor]


class Carry:
    """One pass's view of the states of the `earlier` passes that it reads, and its own state for later ones."""

    def __init__(self, earlier: Sequence[State]) -> None:
        self._earlier = earlier
        self._state: dict[Key, Tensor] | None = {}

    def write(self, key: Key, value: Tensor) -> None:
        """A layer that checkpointing runs again after `close` writes nothing."""
        if self._state is not None and self._state.setdefault(key, value) is not value:
            raise Unsupported("it calls one attention or recurrent layer twice")

    def read(self, key: Key, differentiable: bool) -> list[Tensor]:
        """From each earlier pass that has it. One that ran without a graph does not know which layers are frozen."""
        return [state[key] if differentiable else state[key].detach() for state in self._earlier if key in state]

    def close(self) -> State:
        state, self._state = self._state, None
        return state or {}


@contextmanager
def unsaved(*recipes: tuple[Make, Tensor]) -> Iterator[list[Tensor]]:
    """Each `make(source)`. What the block would save of those for backward is made again from the sources instead.

    So a graph holds no copy of its ancestors' keys and values, and none for each branch.
    """
    made = [make(source) for make, source in recipes]
    if torch.compiler.is_compiling():
        yield made
        return
    by_id = dict(zip(map(id, made), recipes, strict=True))
    pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(True) or (Tensor.detach, lambda x: x)

    def save(tensor: Tensor) -> tuple[Make | None, Any]:
        make, source = by_id.get(id(tensor), (None, tensor))
        return make, pack(source)

    def load(saved: tuple[Make | None, Any]) -> Tensor:
        make, source = saved[0], unpack(saved[1])
        return make(source) if make else source

    try:
        with torch.autograd.graph.saved_tensors_hooks(save, load):
            yield made
    finally:
        by_id.clear()
