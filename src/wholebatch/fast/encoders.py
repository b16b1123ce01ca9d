"""Fast paths for an encoder that the user's callback calls: trimmed passes, and on a GPU packed ones.

The callback gets its padded micro-batch and padded states. Only the transformers model in between runs on a pack.
"""

import inspect
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wholebatch import _tree
from wholebatch._errors import notice
from wholebatch._patch import swapped
from wholebatch.batching import pytree
from wholebatch.batching.input_spec import InputSpec
from wholebatch.fast import trimming
from wholebatch.fast.layers import REWRITES, Layers
from wholebatch.fast.packing import Pack, packable
from wholebatch.fast.patch import Unsupported, rewritten, trial
from wholebatch.fast.verify import Packing, Verifier
from wholebatch.objectives import Callback, ModelContext

_NOISE = 1e4  # The states of padding in the trial, which a callback that reads them cannot hide.
# These packages' hooks do not depend on the shape of a pass.
_BLIND_HOOKS = ("wholebatch.", "torch.distributed.", "deepspeed.", "transformers.utils.", "transformers.modeling_utils")


class Prepared(NamedTuple):
    micro: Any
    pack: Pack | None


@dataclass(frozen=True)
class Backbone:
    """A transformers model that returns each token's states, with the rewrites that it allows."""

    module: nn.Module
    packing: Packing
    layers: Layers
    noise: float | None = None

    @contextmanager
    def packed(self, micro: Mapping[str, Any], pack: Pack) -> Iterator[None]:
        inputs = {key: _identity(tensor) for key, tensor in trimming.per_token(micro).items()}
        with swapped([(self.module, "forward", partial(self._forward, self.module.forward, inputs, pack))]):
            yield

    def _forward(
        self, own: Callable[..., Any], inputs: dict[str, Hashable], pack: Pack, /, *args: Any, **kwargs: Any
    ) -> Any:
        named = dict(zip(["input_ids"], args, strict=False)) | kwargs
        given = {key: value for key, value in named.items() if isinstance(value, Tensor)}
        unchanged = all(_identity(x) == inputs.get(key) for key, x in given.items())
        if len(args) > 1 or not unchanged or inputs.keys() - given.keys() - {"token_type_ids"}:
            return own(*args, **kwargs)  # The pack was made of other inputs than these.
        if _is_watched(self.module) or _is_checkpointed():
            return own(*args, **kwargs)

        def unpacked(states: Tensor) -> Tensor:
            if states.shape[:2] != (1, pack.size) or states.ndim != 3:
                raise Unsupported("it pools its tokens by itself")
            padded = pack.unpack(states)
            padding = given["attention_mask"][..., None].to(padded.device) == 0 if self.noise else None
            return padded if padding is None else padded.masked_fill(padding, self.noise or 0)

        swaps = [*self.layers.swaps(), *self.packing.swaps(pack)]
        if pooler := getattr(self.module, "pooler", None):
            swaps.append((pooler, "forward", lambda states, pool=pooler.forward: pool(unpacked(states))))
        named |= {key: pack.inputs[key] for key in (*given, "position_ids")} | _without_cache(self.module)
        with rewritten(self.module, swaps):
            output = own(**named)
        pooled = {("pooler_output",)} if pooler else set()
        return pytree.rebuild(
            output, lambda path, x: unpacked(x) if isinstance(x, Tensor) and path not in pooled else x
        )


@dataclass(frozen=True)
class Encoder:
    """How the passes of one stream run. Call the callback on `prepared.micro`, inside `running(prepared)`."""

    trimmed: bool = False
    backbone: Backbone | None = None
    left: bool = True
    """Whether passes with padding on the left may be packed too. Pooling the first column would read it."""

    @property
    def spec(self) -> InputSpec:
        return InputSpec("trimmed" if self.trimmed else "kept", self.prepare)

    def prepare(self, micro: Any) -> Prepared:
        micro = trimming.trim(micro) if self.trimmed else micro
        inputs = trimming.per_token(micro)
        if not self.backbone or "input_ids" not in inputs:
            return Prepared(micro, None)
        mask = inputs["attention_mask"] != 0
        fits = packable(mask) and (mask.any(1) if self.left else mask[:, 0]).all()
        return Prepared(micro, self.backbone.packing.pack(inputs, share=False) if fits else None)

    @contextmanager
    def running(self, prepared: Prepared) -> Iterator[None]:
        # In inference mode, tensors do not show that they were edited.
        if self.backbone and prepared.pack and not torch.is_inference_mode_enabled():
            with self.backbone.packed(prepared.micro, prepared.pack):
                yield
        else:
            yield


def choose(probe: ModelContext, callbacks: Mapping[str, Callback]) -> dict[str, Encoder]:
    """For each stream, the fastest way of running it that gives its callback's own result."""
    if not probe.fast:
        return dict.fromkeys(callbacks, Encoder())
    backbones: dict[nn.Module, Backbone] = {}
    found = {}
    for stream, encode in callbacks.items():
        found[stream] = Encoder(trimming.can_trim(probe, stream, encode))
        if found[stream].trimmed and probe.device.type == "cuda":
            padded = trimming.padded_sample(probe, stream)
            with suppress(Unsupported), trial():
                module = _called(probe, encode, padded)
                backbone = backbones[module] = backbones.get(module) or _verified(probe, module)
                right, left = _trial_rows(padded)
                _compare(probe, encode, right, backbone)
                found[stream] = Encoder(trimmed=True, backbone=backbone, left=False)
                _compare(probe, encode, left, backbone)
                found[stream] = Encoder(trimmed=True, backbone=backbone)
    if refusals := [refusal for backbone in backbones.values() for refusal in backbone.layers.refusals]:
        notice(f"This model {'; and it '.join(refusals)}. That costs time or memory, not accuracy.")
    return found


def optimizations(context: ModelContext, chosen: Mapping[str, Encoder]) -> dict[str, str]:
    """Each fast path with "on" if any stream has it, or with why it is off."""
    backbones = [encoder.backbone for encoder in chosen.values() if encoder.backbone]
    on = {name for backbone in backbones for name in ("pack", "attention", *backbone.layers.rewrites)}
    why = dict.fromkeys(["pack", "attention", *REWRITES], "the encoder does not run packed, which needs a GPU's kernel")
    why |= dict.fromkeys(REWRITES if backbones else (), "the model has no layer that it suits")
    found = {name: "on" if name in on else why[name] if context.fast else "fast=False" for name in why}
    return trimming.optimizations(context, any(encoder.trimmed for encoder in chosen.values())) | found


def _called(probe: ModelContext, encode: Callback, micro: Any) -> nn.Module:
    """The innermost transformers model without a head that `encode` runs."""
    calls: list[nn.Module] = []

    def record(module: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        calls.append(module)
        return own(*args, **kwargs)

    bare = [m for m in probe.model.modules() if hasattr(type(m), "get_output_embeddings") and m.base_model is m]
    with swapped([(module, "forward", partial(record, module, module.forward)) for module in bare]):
        probe.run(encode, micro)
    if not calls:
        raise Unsupported("it is not a transformers model")
    return calls[-1]


def _verified(probe: ModelContext, module: nn.Module) -> Backbone:
    verifier = Verifier(probe, lambda _, inputs: module(**inputs, **_without_cache(module))[0], module)
    if not (packing := verifier.packing(kernel=True)).kernels:
        raise Unsupported("sorted passes have too little padding to gain from packing without the kernel")
    return Backbone(module, packing, Layers(verifier, REWRITES))


def _trial_rows(padded: Any) -> tuple[Any, Any]:
    """A sample with padding on the right, and on the left. Its first row has only one token."""
    inputs = trimming.per_token(padded)
    order = (inputs["attention_mask"] == 0).long().argsort(dim=1, stable=True)
    right = {(key,): x.gather(1, order) for key, x in inputs.items()}
    right["attention_mask",][:, 0], right["attention_mask",][0, 1:] = 1, 0
    return pytree.fill(padded, right), pytree.fill(padded, {path: x.flip(1) for path, x in right.items()})


def _compare(probe: ModelContext, encode: Callback, padded: Any, backbone: Backbone) -> None:
    def run(model: nn.Module, prepared: Prepared) -> Any:
        with Encoder(backbone=replace(backbone, noise=_NOISE)).running(prepared):
            return encode(model, prepared.micro)

    prepared = Encoder(backbone=backbone).prepare(padded)
    if not (prepared.pack and trimming.alike(probe.run(run, prepared), probe.run(encode, padded))):
        raise Unsupported("its callback reads the states of padding")


def _is_watched(model: nn.Module) -> bool:
    """Whether a hook of the user's would see the packed row in place of the rows that it expects."""
    parts = (part for part in _tree.modules(model) if part is not model)
    tables = (table for part in parts for table in (part._forward_hooks, part._forward_pre_hooks))
    hooks = (getattr(hook, "func", hook) for table in tables for hook in table.values())
    return not all((getattr(hook, "__module__", None) or "").startswith(_BLIND_HOOKS) for hook in hooks)


def _is_checkpointed() -> bool:
    """Whether a checkpoint surrounds this call. It would run the call again in backward, without the pack."""
    return any("checkpoint" in frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))


def _identity(tensor: Tensor) -> Hashable:
    """Equal for an alias, such as ZeRO 3 makes of each input, until either is written to."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor._version


def _without_cache(module: nn.Module) -> dict[str, bool]:
    return {"use_cache": False} if "use_cache" in inspect.signature(type(module).forward).parameters else {}
