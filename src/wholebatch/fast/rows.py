"""The fast paths that rearrange a pass's rows: `trim`, `pack`, `share` and `attention`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.fast import attention, passes, recurrent
from wholebatch.fast.masks import Kernels
from wholebatch.fast.packing import pack, packable
from wholebatch.fast.passes import FastPath, On, Pass
from wholebatch.fast.patch import Unsupported
from wholebatch.fast.tree import TokenTree
from wholebatch.fast.trial import Trial
from wholebatch.swaps import Swap

# These depend on the rest of the packed row, but only after thousands of tokens or after particular ones.
_UNSEEN = ("log_scaling_n_floor", "alora_invocation_tokens", "token_dropout")
_COPIES = 32  # Bytes for each feature of one layer's keys, while its attention gathers and differentiates them.


class Trim(FastPath):
    """Drops the columns after the last attended one."""

    @classmethod
    def verify(cls, trial: Trial, on: On) -> "Trim":
        _require_all_keys(trial)
        return cls()

    def prepare(self, micro: Pass) -> Pass:
        if micro.pack:
            return micro
        width = int((micro.attended % micro.width).max()) + 1
        where = torch.arange(micro.inputs["input_ids"].numel(), device=micro.attended.device)
        inputs = {key: value[:, :width] for key, value in micro.inputs.items()}
        return micro.moved(inputs, where // micro.width * width + where % micro.width)


@dataclass(frozen=True)
class Packing(FastPath):
    """Runs the rows as one, without padding."""

    configs: list[Any]
    mixers: list[nn.Module]
    tuned: list[Any]
    """Llama 4's layers that scale a query by its column."""
    first_position: int | None = None

    @classmethod
    def verify(cls, trial: Trial, on: On) -> "Packing":
        _require_all_keys(trial)
        tuned = [module for module in trial.model.modules() if vars(module).get("attn_temperature_tuning")]
        if any(type(module).__name__ != "Llama4TextAttention" for module in tuned):
            raise Unsupported("it uses attn_temperature_tuning")
        packing = cls(attention.configs(trial.model), recurrent.mixers(trial.model), tuned)
        adapters = getattr(trial.core, "peft_config", {}).values()
        for setting in _UNSEEN:
            if any(getattr(config, setting, None) for config in (*packing.configs, *adapters)):
                raise Unsupported(f"it uses {setting}")
        packing._require_isolation(trial)
        return packing._numbered(trial)

    def takes(self, inputs: Mapping[str, Tensor], mask: Tensor) -> bool:
        """A pack keeps a token's position, and not its column."""
        given = inputs.get("position_ids") if self.tuned else None
        same = given is None or bool((given == torch.arange(mask.shape[1], device=mask.device))[mask].all())
        return same and packable(mask)

    def prepare(self, micro: Pass) -> Pass:
        if micro.pack or not self.takes(micro.inputs, mask := micro.mask()):
            return micro
        packed = pack(micro.inputs | {"attention_mask": mask}, self.first_position)
        assert packed.where is not None
        return micro.moved(packed.inputs, packed.where)._replace(pack=packed)

    def apply(self, micro: Pass, earlier: list[Swap]) -> list[Swap]:
        if not micro.pack:
            return []
        swaps = attention.swaps(self.configs, micro.pack) + recurrent.swaps(self.mixers, micro.pack)
        return swaps + [
            (x, "floor_scale", _divisors(micro.inputs["position_ids"][0], x.floor_scale)) for x in self.tuned
        ]

    def _require_isolation(self, trial: Trial) -> None:
        """Fill one row with NaN. It crosses a leak of any weight, even 0, where a comparison would see rounding."""
        on = {"pack": self}
        poisoned = passes.prepare(on, trial.rows).attended[trial.rows.attended // trial.rows.width == 1]

        def poison(module: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
            return embeddings.index_fill(1, poisoned.to(embeddings.device), math.nan)

        with trial.core.get_input_embeddings().register_forward_hook(poison):
            spoiled = [math.isinf(error) for error in trial.errors(trial.run(on))]
        if not spoiled.pop(1):
            raise Unsupported("its rows cannot be shown to stay apart")
        if any(spoiled):
            raise Unsupported("its tokens meet outside attention, as in a convolution or a recurrence")

    def _numbered(self, trial: Trial) -> "Packing":
        """Find how the model numbers its tokens. In half precision, a wrong numbering can be within the tolerance."""
        # Llama takes the column, OPT counts attended tokens, and RoBERTa starts that count after its padding index.
        tables = (part for name, part in trial.core.named_modules() if "position" in name)
        offsets = (getattr(table, "padding_idx", None) for table in tables)
        firsts = [None, 0, *(offset + 1 for offset in offsets if offset is not None)]
        rules = [replace(self, first_position=first) for first in firsts]
        outputs = [trial.run({"pack": rule}) for rule in rules]
        inputs = trial.rows.inputs | {"position_ids": torch.zeros_like(trial.rows.inputs["input_ids"])}
        if torch.equal(outputs[0], trial.run({"pack": self}, trial.rows._replace(inputs=inputs))):
            raise Unsupported("it ignores position_ids")
        errors = [max(trial.errors(output)) for output in outputs]
        return next(rule for rule, error in zip(rules, errors, strict=True) if error <= 2 * min(errors) + 1e-5)


@dataclass(frozen=True)
class Share(FastPath):
    """Runs rows as the tree of their common prefixes, in packs that may end anywhere in a row."""

    first_position: int | None
    token_bytes: tuple[int, int] = (0, 0)
    """A token's keys and values in all layers with their gradient in fp32, and one layer's copies of them."""

    @classmethod
    def verify(cls, trial: Trial, on: On) -> "Share":
        path = cls(packing(on).first_position)
        sizes = trial.carried({"pack": packing(on), "share": path})
        return replace(path, token_bytes=(sum(n * (size + 4) for n, size in sizes), _COPIES * max(sizes)[0]))

    def tree(self, batches: Sequence[Pass], share: bool = True) -> TokenTree:
        return TokenTree(batches, self.first_position, share)


@dataclass(frozen=True)
class Attention(FastPath):
    """Runs a pack's plain attention in FlashAttention on a GPU, and in `cpu.blocks` or `cpu.subtrees` on a CPU."""

    configs: list[Any]
    kernels: Kernels = field(default_factory=Kernels)

    @classmethod
    def verify(cls, trial: Trial, on: On) -> "Attention":
        path = cls(packing(on).configs)
        trial.run({**on, "attention": path})
        if not path.kernels.used:
            raise Unsupported("no kernel takes its kind of attention on this device and in this precision")
        return path

    def apply(self, micro: Pass, earlier: list[Swap]) -> list[Swap]:
        return attention.swaps(self.configs, micro.pack, self.kernels) if micro.pack else []


def _divisors(positions: Tensor, scale: int) -> Tensor:
    """One for each token, with which floor((index + 1) / divisor) is floor((position + 1) / scale)."""
    return torch.arange(1, len(positions) + 1, device=positions.device) / ((positions + 1) // scale + 0.5)


def _require_all_keys(trial: Trial) -> None:
    if attention.picks_keys(trial.model):
        raise Unsupported("its sparse attention breaks ties between keys by the width of the batch")


def packing(on: On) -> Packing:
    if not isinstance(found := on.get("pack"), Packing):
        raise Unsupported("its rows are not packed")
    return found
