"""Drawing the same random numbers again."""

from typing import Any

from wholebatch.batching import pytree
from wholebatch.state import RandomState

__all__ = ["RandContext"]


class RandContext:
    """Inside the block, the host and the devices of `tensors` draw what they drew after this object was made.

    Afterwards the generators go on from where they were before the block.
    """

    def __init__(self, *tensors: Any) -> None:
        self._devices = {leaf.device for leaf in pytree.tensors(tensors).values()}
        self._recorded = RandomState(self._devices)
        self._outside: list[RandomState] = []

    def __enter__(self) -> None:
        self._outside.append(RandomState(self._devices))
        self._recorded.restore()

    def __exit__(self, *error: object) -> None:
        self._outside.pop().restore()
