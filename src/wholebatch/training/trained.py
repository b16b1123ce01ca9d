"""A line that says which parameters train."""

import re
from collections import Counter
from typing import Any

from torch import nn

from wholebatch.fast.quantised import QuantisedLinear
from wholebatch.models import parts

# The first that matches a module's name or class, from the innermost module outwards.
_KINDS = {
    "norms": "norm",
    "experts": "expert",
    "attention": "attention|attn",
    "state-space layers": "mixer|mamba",
    "MLP": "mlp|feed_?forward|ffn|intermediate|^output |^fc[12] ",
    "embeddings": "embeddings? ",
}
_ORDER = ["attention", "state-space layers", "MLP", "experts", "routers", "embeddings", "head", "norms", "other"]


def what_trains(model: nn.Module) -> str:
    """Such as "960 of 20,000 parameters: adapters on attention 448, MLP 480; token rows 32". Call it unsharded."""
    special = dict.fromkeys(parts.routers(model), "routers")
    for core in (x for x in model.modules() if hasattr(type(x), "get_output_embeddings")):
        for kind, layer in zip(("embeddings", "head"), parts.tables(core).values(), strict=False):
            special.setdefault(layer, kind)
    adapters, whole, rows = Counter[str](), Counter[str](), 0
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "trainable_tokens" in name:
            rows += parameter.numel()
        elif parameter.requires_grad:
            (adapters if ".lora_" in name else whole)[_kind(model, name, special)] += parameter.numel()
    groups = [
        f"{title} " + ", ".join(f"{kind} {counts[kind]:,}" for kind in _ORDER if counts[kind])
        for title, counts in (("adapters on", adapters), ("whole", whole))
        if counts
    ]
    packed = (x for x in model.modules() if isinstance(x, QuantisedLinear))
    total = sum(x.numel() for x in model.parameters())
    total += sum(x.in_features * x.out_features - x.weight.numel() for x in packed)
    trained = adapters.total() + whole.total() + rows
    return f"{trained:,} of {total:,} parameters: " + "; ".join(groups + [f"token rows {rows:,}"] * bool(rows))


def _kind(model: nn.Module, name: str, special: dict[Any, str]) -> str:
    path, labels = name.split(".")[:-1], []
    for depth in range(len(path), 0, -1):
        module = model.get_submodule(".".join(path[:depth]))
        if module in special:
            return special[module]
        inner = getattr(type(module), "get_base_layer", lambda x: x)(module)
        if not hasattr(type(inner), "get_output_embeddings"):  # A whole model's name says nothing of its parts.
            labels.append(f"{path[depth - 1]} {type(inner).__name__} ".lower())
    kinds = [kind for label in labels for kind, pattern in _KINDS.items() if re.search(pattern, label)]
    if kinds[:1] == ["MLP"]:  # An expert is one, and so is the output layer of BERT's attention by its name.
        kinds = [kind for kind in kinds if kind in ("experts", "attention")] or kinds
    return kinds[0] if kinds else "other"
