"""Attention for a `Pack` that equals the model's own attention on each row alone, causal or bidirectional.

The rows are cut out of the pack and given to the model's own mask and attention functions, so windows of any size,
soft-capping and attention sinks need no code here. Everything outside attention sees one long row.
"""

import sys
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from wholebatch.fast import blocks
from wholebatch.fast.packing import Pack
from wholebatch.fast.patch import Swap, Unsupported
from wholebatch.fast.precision import compute_dtype

_NAME = "wholebatch"

Kernel = Literal["varlen", "blocks"] | None
"""What runs plain attention: torch's kernel for half precision on a GPU, ours for fp32 on a CPU, or the model's own."""


def configs(model: nn.Module) -> list[Any]:
    """The transformers configurations that choose this model's attention."""
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if hasattr(config, "_attn_implementation")}.values())


def swaps(configs: list[Any], pack: Pack, *, kernel: Kernel = None) -> list[Swap]:
    """What makes a model with these `configs` keep the rows of `pack` apart."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _mask)
    changes: list[Swap] = []
    for config in configs:
        changes.append((config, "_wholebatch_masks", partial(_Masks, pack, config._attn_implementation, kernel)))
        changes.append((config, "_attn_implementation_internal", _NAME))
    return changes


class _Masks:
    """Travels to the layers in place of the mask. It is no tensor, so a layer that would read a mask fails."""

    def __init__(self, pack: Pack, implementation: str, kernel: Kernel, request: dict[str, Any]) -> None:
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

        # transformers allows neither skip when it has laid something over the mask, which may depend on the data.
        self.causal = bool(request.get("allow_is_causal_skip"))
        if not self.causal and not request.get("allow_is_bidirectional_skip"):
            raise Unsupported("it builds an attention mask of its own")
        if not self.causal and len(pack.tokens) != len(pack.homes):
            raise Unsupported("its tokens attend to later ones")
        if not request["q_length"] == request["kv_length"] == len(pack.homes):
            raise Unsupported("it adds tokens of its own to a row")

        self.pack, self.implementation = pack, implementation
        # A model's eager function is its own, and may do what no option and no short trial shows.
        self.kernel = kernel if implementation != "eager" and _covers(request.get("local_size"), pack) else None
        self.groups = []
        for rows, width, mask, *_ in pack.groups:
            shape: dict[str, Any] = {"q_length": width, "kv_length": width}
            if self.causal:  # no token sees the padding to its right, so one mask serves every row
                shape |= {"batch_size": 1, "attention_mask": None}
            else:
                shape |= {"batch_size": rows, "attention_mask": _to(mask, request["device"])}
                shape["allow_is_bidirectional_skip"] = mask is None
            self.groups.append(ALL_MASK_ATTENTION_FUNCTIONS[implementation](**request | shape))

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


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, size) and returns (1, tokens, heads, size), as the attention interface does."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if not isinstance(attention_mask, _Masks):
        raise Unsupported("it builds an attention mask of its own")
    masks, pack, device = attention_mask, attention_mask.pack, query.device
    options.pop("position_ids", None)  # flash attention would look for row boundaries in them
    states = [state.squeeze(0).transpose(0, 1) for state in (query, key, value)]
    kernel, scale = masks.kernel if _is_plain(query, value, options, pack) else None, options.get("scaling")
    if kernel == "varlen" and compute_dtype(value).itemsize == 2:
        return _varlen(states, pack, masks.causal, scale)[None], None
    blocked = kernel == "blocks" and masks.causal and all(compute_dtype(x) == x.dtype == torch.float32 for x in states)

    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(masks.implementation, eager)
    slots, sizes = pack.slots.to(device), [group.rows * group.width for group in pack.groups]
    pieces = zip(*(state.index_select(0, slots).split(sizes) for state in states), strict=True)
    outputs = []
    for group, mask, piece in zip(pack.groups, masks.groups, pieces, strict=True):
        query, key, value = (state.unflatten(0, (group.rows, group.width)) for state in piece)
        if blocked and group.width <= blocks.LONGEST:
            factor = query.shape[-1] ** -0.5 if scale is None else scale
            output = blocks.attention(query, key, value, factor, group.lengths, group.start)
        else:
            output = attend(module, *(x.transpose(1, 2) for x in (query, key, value)), _to(mask, device), **options)[0]
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs).index_select(0, pack.homes.to(device))[None], None


def _is_plain(query: Tensor, value: Tensor, options: dict[str, Any], pack: Pack) -> bool:
    asked = {name for name, option in options.items() if isinstance(option, Tensor) or option}
    return (
        asked <= {"scaling", "sliding_window", "is_causal", "use_cache", "return_dict", "output_router_logits"}
        and _covers(options.get("sliding_window"), pack)
        and query.shape[-1] == value.shape[-1]
    )


def _varlen(states: list[Tensor], pack: Pack, causal: bool, scale: float | None) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    device, dtype, heads = states[0].device, compute_dtype(states[2]), states[0].shape[1]
    shared = len(pack.tokens) != len(pack.homes)
    if shared:
        states = [state.index_select(0, pack.tokens.to(device)) for state in states]
    query, key, value = (state.to(dtype) for state in states)
    if key.shape[1] != heads:  # torch 2.11's kernel does not take grouped heads
        key, value = (state.repeat_interleave(heads // state.shape[1], 1) for state in (key, value))
    bounds, longest = pack.bounds.to(device), pack.longest
    window = (-1, 0) if causal else (-1, -1)
    output = varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=window)
    assert isinstance(output, Tensor)
    return output.index_select(0, pack.firsts.to(device)) if shared else output


def _covers(window: int | None, pack: Pack) -> bool:
    return window is None or pack.longest <= window


def _to(mask: Any, device: torch.device) -> Any:
    return None if mask is None else mask.to(device)
