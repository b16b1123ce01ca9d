"""Attention for a `Pack` that equals the model's own attention on each row alone, causal or bidirectional.

On a GPU one variable-length kernel takes the pack as it is. Otherwise the rows are cut out. Short, plain ones on a CPU
go to `cpu.blocks`, and the rest to the model's own mask and attention functions, so soft-capping and attention sinks
need no code here. Everything outside attention sees one long row.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.fast import flash
from wholebatch.fast.cpu import blocks
from wholebatch.fast.groups import Group, Groups
from wholebatch.fast.packing import Pack
from wholebatch.fast.patch import Unsupported
from wholebatch.fast.precision import compute_dtype
from wholebatch.swaps import Swap

_NAME = "wholebatch"
# Under a window, long rows attend this many queries at a time, so that no mask has a row's length squared.
_TILE = 1024
_TOP_KEYS = ("index_topk", "index_topk_blocks", "indexer_budget", "keep_window_size")


@dataclass
class Kernels:
    """Allows the kernels, and records whether a layer took one."""

    used: bool = False


def configs(model: nn.Module) -> list[Any]:
    """The transformers configurations that choose this model's attention."""
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if hasattr(config, "_attn_implementation")}.values())


def picks_keys(model: nn.Module) -> bool:
    """Whether queries see only their best keys. Ties then fall by the padded width, in rows too long to try."""
    return any(getattr(config, setting, None) for config in configs(model) for setting in _TOP_KEYS)


def swaps(configs: list[Any], pack: Pack, kernels: Kernels | None = None) -> list[Swap]:
    """What makes a model with these `configs` keep the rows of `pack` apart."""
    from transformers import AttentionInterface, AttentionMaskInterface

    changes: list[Swap] = [
        (AttentionInterface._global_mapping, _NAME, _attend),
        (AttentionMaskInterface._global_mapping, _NAME, _mask),
    ]
    for config in configs:
        changes.append((config, "_wholebatch_masks", partial(_Masks, pack, config._attn_implementation, kernels)))
        changes.append((config, "_attn_implementation_internal", _NAME))
    return changes


class _Masks:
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
        stock = getattr(_registered(implementation), "__module__", "").startswith("transformers.")
        self.kernels = kernels if stock else None
        self._offsets = implementation in ("sdpa", "eager")  # Whether the masks can begin at any query and key.
        self._tiles: dict[int, list[tuple[slice, slice, Any]]] = {}

    @cached_property
    def groups(self) -> Groups:
        return self.pack.grouping.on(torch.device(self._request["device"]), skip_prefixes=self._offsets)

    def tiles(self, group: Group) -> list[tuple[slice, slice, Any]]:
        """Ranges of a group's queries, each with the keys that it can see, and the model's own mask for those."""
        if id(group) not in self._tiles:
            window, width = self._request.get("local_size"), group.width
            ranges = [(slice(group.start, width), slice(0, width))]
            if window is not None and width > window + _TILE and self._offsets:
                ahead = 0 if self.causal else window
                tiles = (slice(start, min(start + _TILE, width)) for start in range(group.start, width, _TILE))
                ranges = [(tile, slice(max(0, tile.start - window), min(width, tile.stop + ahead))) for tile in tiles]
            self._tiles[id(group)] = [(queries, keys, self._own(group, queries, keys)) for queries, keys in ranges]
        return self._tiles[id(group)]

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

    def __getitem__(self, index: Any) -> "_Masks":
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


def _mask(**request: Any) -> _Masks:
    return request["config"]._wholebatch_masks(request)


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


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, size) and returns (1, tokens, heads, size), as the attention interface does."""
    if not isinstance(attention_mask, _Masks):
        raise Unsupported("it builds an attention mask of its own")
    masks, pack = attention_mask, attention_mask.pack
    if not masks.causal and pack.keys is not None:
        raise Unsupported("its tokens attend to later ones")
    options.pop("position_ids", None)  # flash attention would look for row boundaries in them
    states = [state.squeeze(0).transpose(0, 1) for state in (query, key, value)]
    kernels, band = masks.kernels if _is_plain(query, value, options) else None, masks.band
    dtype, scale, dropout = compute_dtype(value), options.get("scaling"), options.get("dropout") or 0.0
    if kernels and band and flash.takes(states[0], states[1], dtype, band, dropout, late=pack.keys is not None):
        kernels.used = True
        query, key, value = (state.to(dtype) for state in states)
        if pack.keys is not None:
            key, value = (_Repeated.apply(state, pack.keys.to(state.device)) for state in (key, value))
        bounds = pack.bounds.to(query.device)
        return flash.attention(query, key, value, bounds, band, scale, dropout)[None], None

    own = _registered(masks.implementation) or sys.modules[type(module).__module__].eager_attention_forward
    blocked = (
        band == (True, None) and not dropout and all(x.is_cpu and x.dtype == dtype == torch.float32 for x in states)
    )
    outputs = []
    for group, query, key, value in _cut_out(masks.groups, states):
        if kernels and blocked and group.width <= blocks.LONGEST:
            kernels.used = True
            output = blocks.attention(
                query, key, value, query.shape[-1] ** -0.5 if scale is None else scale, group.lengths
            )
        else:
            output = _in_tiles(partial(own, module, **options), query, key, value, masks.tiles(group))
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs).index_select(0, masks.groups.homes.to(query.device))[None], None


def _cut_out(groups: Groups, states: list[Tensor]) -> Iterator[tuple[Group, Tensor, Tensor, Tensor]]:
    """Each group with its queries, keys and values, as (rows, tokens, heads, size)."""
    queries = groups.queries, [group.rows * (group.width - group.start) for group in groups.members]
    keys = groups.keys, [group.rows * group.width for group in groups.members]
    pieces = (
        _Repeated.apply(state, slots.to(state.device)).split(sizes)
        for state, (slots, sizes) in zip(states, (queries, keys, keys), strict=True)
    )
    for group, *piece in zip(groups.members, *pieces, strict=True):
        yield group, *(state.unflatten(0, (group.rows, -1)) for state in piece)


def _registered(implementation: str) -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS.get_interface(implementation, None)


def _in_tiles(
    attend: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, tiles: list[tuple[slice, slice, Any]]
) -> Tensor:
    outputs, parts = [], query.split([queries.stop - queries.start for queries, _, _ in tiles], 1)
    for part, (_, keys, mask) in zip(parts, tiles, strict=True):
        states = (state.transpose(1, 2) for state in (part, key[:, keys], value[:, keys]))
        outputs.append(attend(*states, None if mask is None else mask.to(query.device))[0])
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def _is_plain(query: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    """Whether a layer asks for nothing beyond its mask. Models also hand on their caller's flags and names."""
    asked = {
        name
        for name, option in options.items()
        if isinstance(option, Tensor) or (option and not isinstance(option, bool | str))
    }
    return asked <= {"scaling", "dropout", "sliding_window"} and query.shape[-1] == value.shape[-1]


class _Repeated(torch.autograd.Function):
    """`states[index]`, whose gradient is summed in at least fp32, since hundreds of rows may share a token."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = states.shape
        return states.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add_(0, ctx.saved_tensors[0], wide).to(grad.dtype), None
