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
    attend, groups, outputs = partial(_tile, partial(own, module, **options), masks), masks.groups, []
    if masks.recomputed:
        outputs = list(_recomputed(attend, masks, query, seen))
    for group, *states in () if outputs else _cut_out(groups, [query, *(join(x) for join, x in seen)]):
        if on_host and blocked and group.width <= blocks.LONGEST:
            on_host.used = True
            outputs.append(blocks.attention(states[0], states[1], states[2], scale, group.lengths))
        else:
            tiles = masks.tiles(group)
            parts = states[0].split([queries.stop - queries.start for queries, _ in tiles], 1)
            each = [attend(group, *x, y, *(z[:, x[1]] for z in states[1:])) for x, y in zip(tiles, parts, strict=True)]
            outputs.append(torch.cat(each, 1) if len(each) > 1 else each[0])
    return torch.cat([x.flatten(0, 1) for x in outputs]).index_select(0, groups.homes.to(query.device))[None], None


def _after_past(pack: Pack, name: Key, own: Tensor, dtype: torch.dtype) -> Make:
    """What puts the ancestors' keys, or values, before a pack's `own`. It also leaves those that later passes need."""
    if pack.carry is None:
        return lambda own: own
    if pack.carried is not None:
        pack.carry.write(name, own.index_select(0, pack.carried.to(own.device)).to(dtype))
    past = list(zip(pack.carry.read(name, own.requires_grad), pack.layout.reads, strict=True))
    return lambda own: torch.cat([*(x[:count].to(own) for x, count in past), own]) if past else own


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


def _tile(own: Callable[..., Any], masks: Masks, group: Group, queries: slice, keys: slice, *states: Tensor) -> Tensor:
    mask = masks.of(group, queries, keys)
    return own(*(x.transpose(1, 2) for x in states), None if mask is None else mask.to(states[0].device))[0]


def _recomputed(
    attend: Callable[..., Tensor], masks: Masks, query: Tensor, seen: list[tuple[Make, Tensor]]
) -> Iterator[Tensor]:
    """Each group's result, from tiles that gather their own keys and save nothing."""
    groups, joins = masks.groups, [join for join, _ in seen]

    def tile(group: Group, ranges: tuple[slice, slice], slots: Tensor, query: Tensor, *own: Tensor) -> Tensor:
        states = (
            _gathered(join, slots.flatten(), x).unflatten(0, slots.shape) for join, x in zip(joins, own, strict=True)
        )
        return attend(group, *ranges, query, *states)

    query_sizes, key_sizes = _sizes(groups)
    queries = _Repeated.apply(query, groups.queries.to(query.device)).split(query_sizes)
    for group, own, keys in zip(groups.members, queries, groups.keys.split(key_sizes), strict=True):
        tiles, slots = masks.tiles(group), keys.view(group.rows, -1)
        parts = own.unflatten(0, (group.rows, -1)).split([x.stop - x.start for x, _ in tiles], 1)
        each = (partial(tile, group, ranges, slots[:, ranges[1]]) for ranges in tiles)
        yield torch.cat(
            [checkpoint(x, y, seen[0][1], seen[1][1], use_reentrant=False) for x, y in zip(each, parts, strict=True)], 1
        )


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
