"""What would make a transformers model's gradient depend on the cut, under any objective: put right, or refused."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as torchs_checkpoint

from wholebatch import module_tree
from wholebatch.batching import pytree
from wholebatch.batching.budget import MicroBatch
from wholebatch.batching.widths import Width
from wholebatch.swaps import Swap

CHECKPOINTS = ("_gradient_checkpointing_func", "checkpoint_fn")
"""Where transformers' layers and torch's CheckpointWrapper keep their `checkpoint(function, *args)`."""
_NEFTUNE = "neftune_noise_alpha"
_MARKS = frozenset({*CHECKPOINTS, _NEFTUNE, "rope_type", "long_factor", "scaling_factor", "state"})


class Hazards(NamedTuple):
    """The layers of a model that need such care."""

    rotary: list[nn.Module]
    """Dynamic NTK and LongRoPE choose the frequencies of all tokens by the last position in the pass."""
    noisy: list[nn.Module]
    """NEFTune divides its noise by the root of the pass's width."""
    marked: list[nn.Module]

    @classmethod
    def of(cls, model: nn.Module) -> "Hazards":
        marked = [module for module in module_tree.modules(model) if not module.__dict__.keys().isdisjoint(_MARKS)]
        noisy = [module for module in marked if module.training and vars(module).get(_NEFTUNE)]
        return cls([module for module in marked if goes_by_length(module)], noisy, marked)

    @property
    def read_width(self) -> bool:
        return bool(self.rotary or self.noisy)

    def as_wide_as(self, whole: Width | None, batch: Any) -> list[Swap]:
        """What makes those layers treat a prepared `batch` as they would in a pass of the `whole` width."""
        if not (self.read_width and whole and (own := Width.of(batch))):
            return []
        positions, columns = whole.positions - own.positions, whole.columns - own.columns
        swaps: list[Swap] = [(x, "forward", partial(_rotate, x.forward, positions)) for x in self.rotary if positions]
        for module in self.noisy if columns else ():
            alpha = getattr(module, _NEFTUNE)
            swaps += [
                (module, _NEFTUNE, alpha),
                (module, "forward", partial(_embed, module, module.forward, alpha, columns)),
            ]
        return swaps

    def without_reentry(self) -> list[Swap]:
        """Re-entrant checkpointing cuts the gradient of whatever leaves a layer other than as its result.

        Gemma's shared keys and values do, and a router's logits.
        """
        found = ((module, name, vars(module).get(name)) for module in self.marked for name in CHECKPOINTS)
        return [
            (module, name, partial(checkpoint, use_reentrant=False))
            for module, name, checkpoint in found
            if isinstance(checkpoint, partial)
            and checkpoint.keywords.get("use_reentrant", checkpoint.func is torchs_checkpoint)
        ]

    def refuse_outliers(self, device: torch.device) -> None:
        """On a CPU in training mode, bitsandbytes dequantises the weights and looks for no outliers."""
        for layer in self.marked:
            searches = hasattr(layer, "init_8bit_state") and layer.state.threshold > 0  # type: ignore[union-attr, operator]
            if searches and not (layer.training and device.type == "cpu"):
                raise ValueError(
                    "The model's LLM.int8 layers choose their outlier columns from all tokens of a pass, so its result "
                    "would depend on how the batch is cut. Load it with llm_int8_threshold=0.0, or in 4 bits."
                )


def goes_by_length(module: nn.Module) -> bool:
    kind = str(vars(module).get("rope_type", type(module).__name__ if "inv_freq" in module._buffers else ""))
    scaled = re.search("dynamic|longrope|suscaled", kind, re.IGNORECASE)
    return bool(scaled) and "position_ids" in inspect.signature(module.forward).parameters


def _rotate(own: Callable[..., Any], missing: int, /, *args: Any, **kwargs: Any) -> Any:
    """With one more token, at the global batch's last position."""
    call = inspect.signature(own).bind(*args, **kwargs)
    positions = call.arguments["position_ids"]
    last = (positions.max() + missing).expand(*positions.shape[:-1], 1)
    call.arguments["position_ids"] = torch.cat([positions, last], -1)
    return pytree.rebuild(own(*call.args, **call.kwargs), lambda _, angles: angles[..., :-1, :].contiguous())


def _embed(
    module: nn.Module, own: Callable[..., Tensor], alpha: float, missing: int, /, *args: Any, **kwargs: Any
) -> Tensor:
    """NEFTune's hook runs next, and reads the attribute."""
    embeddings = own(*args, **kwargs)
    width = embeddings.shape[1]
    setattr(module, _NEFTUNE, alpha * math.sqrt(width / max(1, width + missing)))
    return embeddings


class Padding(NamedTuple):
    """What a process tells the others about one stream's passes."""

    width: Width | None
    """Of them all together, if a layer reads it."""
    collated: set[int]
    """The widths that `Rows` gave them."""
    matters: str | None

    @classmethod
    def of(cls, passes: Sequence[MicroBatch], hazards: Hazards, from_rows: bool) -> "Padding":
        own = [micro for micro in passes if micro.collated]
        whole = Width.joined(Width.of(micro.collated) for micro in own) if hazards.read_width else None
        if not from_rows:
            return cls(whole, set(), None)
        reason = next(filter(None, (micro.reads_padding for micro in own)), None)
        return cls(whole, {micro.collated["input_ids"].shape[1] for micro in own}, reason)


def agree(passes: Sequence[MicroBatch], hazards: Hazards, everyone: Sequence[Mapping[str, Padding]]) -> None:
    """Give each pass the width of its stream in the global batch, or refuse where it would need the padding."""
    for stream in everyone[0]:
        widths, collated, reasons = zip(*(theirs[stream] for theirs in everyone), strict=True)
        if any(reasons) and len(set().union(*collated)) > 1:
            raise ValueError(
                f"{next(filter(None, reasons))} Rows pads each pass to another width, so the result would depend on "
                "how the batch is cut. Else pad every row to one fixed width, or pass a collated batch."
            )
        if whole := Width.joined(widths):
            for micro in (micro for micro in passes if micro.stream == stream):
                micro.swaps = hazards.as_wide_as(whole, micro.batch)
