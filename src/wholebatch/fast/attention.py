"""Attention for a `Pack` that equals the model's own attention on each row alone, causal or bidirectional.

On a GPU one variable-length kernel takes the pack as it is. On a CPU, plain attention goes to `cpu.blocks` if rows are
short, and to `cpu.subtrees` if they are long and share a prefix. Otherwise the rows are cut out for the model's own
mask and attention functions, so soft-capping and attention sinks need no code here. Everything else sees one long row.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from wholebatch.fast import flash
from wholebatch.fast.carry import Key, Make, unsaved
from wholebatch.fast.cpu import blocks, subtrees
from wholebatch.fast.groups import Group, Groups
from wholebatch.fast.masks import Kernels, Masks, registered
from wholebatch.fast.packing import Pack
from wholebatch.fast.patch import Unsupported
from wholebatch.fast.precision import compute_dtype
from wholebatch.swaps import Swap

_NAME = "wholebatch"
_TOP_KEYS = ("index_topk", "index_topk_blocks", "indexer_budget", "keep_window_size")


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
        changes.append((config, "_wholebatch_masks", partial(Masks, pack, config._attn_implementation, kernels)))
        changes.append((config, "_attn_implementation_internal", _NAME))
        if getattr(config, "use_bidirectional_attention", None) == "vision":  # A pack has no image to lay over a mask.
            changes.append((config, "use_bidirectional_attention", None))
    return changes


def _mask(**request: Any) -> Masks:
    return request["config"]._wholebatch_masks(request)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, size) and returns (1, tokens, heads, size), as the attention interface does."""
    if not isinstance(attention_mask, Masks):
        raise Unsupported("it builds an attention mask of its own")
    masks, pack, shares = attention_mask, attention_mask.pack, attention_mask.pack.layout.shares
    if not masks.causal and (shares or pack.carry):
        raise Unsupported("its tokens attend to later ones")
    options.pop("position_ids", None)  # flash attention would look for row boundaries in them
    query, key, value = (state.squeeze(0).transpose(0, 1) for state in (query, key, value))
    kernels, band = masks.kernels if _is_plain(query, value, options) else None, masks.band
    dtype, scale, dropout = compute_dtype(value), options.get("scaling"), options.get("dropout") or 0.0
    seen = [(_after_past(pack, (module, name), x, dtype), x) for name, x in (("keys", key), ("values", value))]

    if kernels and band and flash.takes(query, key, dtype, band, dropout, late=shares):
        kernels.used = True
        recipes = [(partial(_gathered, join, pack.keys), x.to(dtype)) for join, x in seen]
        with unsaved(*recipes) if shares else nullcontext([x for _, x in recipes]) as (key, value):
            output = flash.attention(query.to(dtype), key, value, pack.bounds.to(query.device), band, scale, dropout)
        return output[None], None

    on_host = kernels if query.is_cpu and band == (True, None) and not dropout else None
    blocked = on_host and all(x.dtype == dtype == torch.float32 for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if on_host and shares and not (blocked and pack.bounds.longest <= blocks.LONGEST):
        on_host.used = True
        with unsaved(*((join, x.to(dtype).contiguous()) for join, x in seen)) as (key, value):
            return subtrees.attention(query.to(dtype).contiguous(), key, value, scale, masks.calls)[None], None

    own = registered(masks.implementation) or sys.modules[type(module).__module__].eager_attention_forward
    attend, outputs = partial(_tile, partial(own, module, **options), masks), list[Tensor]()
    if masks.recomputed:
        outputs += _recomputed(attend, masks, query, seen)
    else:
        for group, queries, keys, values in _cut_out(masks.groups, [query, *(join(x) for join, x in seen)]):
            if on_host and blocked and group.width <= blocks.LONGEST:
                on_host.used = True
                outputs.append(blocks.attention(queries, keys, values, scale, group.lengths))
            else:
                tiles = _tiles(masks, group, queries)
                outputs.append(_joined([attend(group, x, y, z, keys[:, y], values[:, y]) for x, y, z in tiles]))
    homes = masks.groups.homes.to(query.device)
    return torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, homes)[None], None


def _after_past(pack: Pack, name: Key, own: Tensor, dtype: torch.dtype) -> Make:
    """What puts the ancestors' keys, or values, before a pack's `own`. It also leaves those that later passes need."""
    if pack.carry is None:
        return lambda own: own
    if pack.carried is not None:
        pack.carry.write(name, own.index_select(0, pack.carried.to(own.device)).to(dtype))
    parts = zip(pack.carry.read(name, own.requires_grad), pack.layout.reads, strict=True)
    past = [part if count == len(part) else part[:count] for part, count in parts]
    return lambda own: torch.cat([*(part.to(own) for part in past), own]) if past else own


def _gathered(join: Make, index: Tensor | None, own: Tensor) -> Tensor:
    return join(own) if index is None else _Repeated.apply(join(own), index.to(own.device))


def _sizes(groups: Groups) -> tuple[list[int], list[int]]:
    """How many queries, and how many keys, each group has."""
    return [x.rows * (x.width - x.start) for x in groups.members], [x.rows * x.width for x in groups.members]


def _cut_out(groups: Groups, states: list[Tensor]) -> Iterator[tuple[Group, Tensor, Tensor, Tensor]]:
    """Each group with its queries, keys and values, as (rows, tokens, heads, size)."""
    queries, keys = zip((groups.queries, groups.keys), _sizes(groups), strict=True)
    pieces = (
        _Repeated.apply(state, slots.to(state.device)).split(sizes)
        for state, (slots, sizes) in zip(states, (queries, keys, keys), strict=True)
    )
    for group, *piece in zip(groups.members, *pieces, strict=True):
        yield group, *(state.unflatten(0, (group.rows, -1)) for state in piece)


def _tiles(masks: Masks, group: Group, query: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each tile's range of queries and of keys, with those queries."""
    tiles = masks.tiles(group)
    parts = query.split([queries.stop - queries.start for queries, _ in tiles], 1)
    return ((*tile, part) for tile, part in zip(tiles, parts, strict=True))


def _joined(tiles: list[Tensor]) -> Tensor:
    return torch.cat(tiles, 1) if len(tiles) > 1 else tiles[0]


def _tile(own: Callable[..., Any], masks: Masks, group: Group, queries: slice, keys: slice, *states: Tensor) -> Tensor:
    mask = masks.of(group, queries, keys)
    return own(*(x.transpose(1, 2) for x in states), None if mask is None else mask.to(states[0].device))[0]


def _recomputed(
    attend: Callable[..., Tensor], masks: Masks, query: Tensor, seen: list[tuple[Make, Tensor]]
) -> Iterator[Tensor]:
    """Each group's result, from tiles that gather their own keys and save nothing."""
    groups, (query_sizes, key_sizes), (joins, own) = masks.groups, _sizes(masks.groups), zip(*seen, strict=True)

    def tile(group: Group, slots: Tensor, queries: slice, keys: slice, query: Tensor, *own: Tensor) -> Tensor:
        states = map(_gathered, joins, [slots[:, keys].flatten()] * 2, own)
        return attend(group, queries, keys, query, *(x.unflatten(0, (group.rows, -1)) for x in states))

    parts = _Repeated.apply(query, groups.queries.to(query.device)).split(query_sizes)
    for group, part, slots in zip(groups.members, parts, groups.keys.split(key_sizes), strict=True):
        run = partial(checkpoint, partial(tile, group, slots.view(group.rows, -1)), use_reentrant=False)
        yield _joined([run(*x, *own) for x in _tiles(masks, group, part.unflatten(0, (group.rows, -1)))])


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
