"""What each token of a pack may see, from the model's own request for a mask."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from wholebatch.fast import flash
from wholebatch.fast.cpu import subtrees
from wholebatch.fast.groups import Group, Groups, grouped
from wholebatch.fast.packing import Pack
from wholebatch.fast.patch import Unsupported

# Long rows attend at most this many queries at a time, so that no mask has a row's length squared.
_TILE = 1024
_LEAST_TILE, _SCORES = 64, 2**22  # Where each head would have more scores, a tile has fewer queries.


@dataclass
class Kernels:
    """Allows the kernels, and records whether a layer took one."""

    used: bool = False


def registered(implementation: str) -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS.get_interface(implementation, None)


class Masks:
    """Travels to the layers in place of the mask. It is no tensor, so a layer that would read a mask fails."""

    def __init__(self, pack: Pack, implementation: str, kernels: Kernels | None, request: dict[str, Any]) -> None:
        # transformers allows neither skip when it has laid something over the mask, which may depend on the data.
        self.causal = bool(request.get("allow_is_causal_skip"))
        if not self.causal and not request.get("allow_is_bidirectional_skip"):
            raise Unsupported("it builds an attention mask of its own")
        if not request["q_length"] == request["kv_length"] == pack.size:
            raise Unsupported("it adds tokens of its own to a row")
        self.pack, self.implementation, self._request = pack, implementation, request
        self.band = _band(self.causal, request, pack.bounds.longest)
        # A model's eager function, or one that the caller registered, may do what no option and no short trial shows.
        stock = getattr(registered(implementation), "__module__", "").startswith("transformers.")
        self.kernels = kernels if stock else None
        self._offsets = implementation in ("sdpa", "eager")  # Whether the masks can begin at any query and key.
        explicit = implementation == "eager" or (self._offsets and pack.layout.shares)
        self.recomputed = self.causal and explicit and pack.bounds.longest > _TILE
        """Whether masks and scores are too large to keep, so that backward must compute each tile again."""
        self._kept: dict[tuple[int, int], Any] = {}

    @cached_property
    def groups(self) -> Groups:
        return grouped(self.pack.layout, torch.device(self._request["device"]), skip_prefixes=self._offsets)

    @cached_property
    def calls(self) -> list[subtrees.Call]:
        return subtrees.calls(self.pack.layout.branches)

    def tiles(self, group: Group) -> list[tuple[slice, slice]]:
        """Ranges of a group's queries, each with the keys that it can see."""
        width = group.width
        window, size = min(width, self._request.get("local_size") or width), _TILE
        if self.recomputed:
            size = min(_TILE, max(_LEAST_TILE, _SCORES // (group.rows * window)))
        elif width <= window + _TILE or not self._offsets:
            return [(slice(group.start, width), slice(0, width))]
        ahead = 0 if self.causal else window
        tiles = (slice(start, min(start + size, width)) for start in range(group.start, width, size))
        return [(tile, slice(max(0, tile.start - window), min(width, tile.stop + ahead))) for tile in tiles]

    def of(self, group: Group, queries: slice, keys: slice) -> Any:
        """The model's own mask for a tile."""
        if self.recomputed:
            return self._own(group, queries, keys)
        if (tile := (id(group), queries.start)) not in self._kept:
            self._kept[tile] = self._own(group, queries, keys)
        return self._kept[tile]

    def _own(self, group: Group, queries: slice, keys: slice) -> Any:
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

        shape: dict[str, Any] = {"q_length": queries.stop - queries.start, "q_offset": queries.start}
        shape |= {"kv_length": keys.stop - keys.start, "kv_offset": keys.start}
        if self.causal:  # no token sees the padding to its right, so one mask serves every row
            shape |= {"batch_size": 1, "attention_mask": None}
        else:
            shape |= {"batch_size": group.rows, "attention_mask": group.mask}
            shape["allow_is_bidirectional_skip"] = group.mask is None
        return ALL_MASK_ATTENTION_FUNCTIONS[self.implementation](**self._request | shape)

    def __getitem__(self, index: Any) -> "Masks":
        """Gemma 4 takes a slice of everything before its layers with shared keys."""
        if isinstance(index, tuple) and all(isinstance(x, slice) and x in (slice(None), slice(0, None)) for x in index):
            return self
        raise _MaskRead

    def __getattr__(self, name: str) -> Any:
        raise _MaskRead

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise _MaskRead


class _MaskRead(Unsupported, AttributeError):
    def __init__(self) -> None:
        super().__init__("a layer reads the mask outside transformers' attention interface")
        self.add_note("In backward, the cause is an unknown kind of checkpointing. Turn packing off with `fast=`.")


def _band(causal: bool, request: dict[str, Any], longest: int) -> flash.Band | None:
    """What the model's mask lets a token see, if that depends only on distance. Chunked attention's does not."""
    size = request.get("local_size")
    if size is None or longest <= size:
        return flash.Band(causal, None)
    band = flash.Band(causal, size - 1 if causal else size)
    queries = torch.tensor([[size], [2 * size - 1], [2 * size]], device="cpu")
    keys = torch.arange(3 * size + 2, device="cpu")
    try:
        return band if torch.equal(request["mask_function"](0, 0, queries, keys), band.allows(queries - keys)) else None
    except RuntimeError:  # It reads a tensor of the pass.
        return None
