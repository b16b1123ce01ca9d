"""Fast paths for an encoder that the user's callback calls: trimmed passes, and on a GPU packed ones.

The callback gets its padded micro-batch and padded states. Only the transformers model in between runs on a pack.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from wholebatch._errors import notice
from wholebatch.batching import nest
from wholebatch.batching.layout import Layout
from wholebatch.fast import trimming
from wholebatch.fast.layers import REWRITES, Layers
from wholebatch.fast.packing import Pack, packable
from wholebatch.fast.patch import Unsupported, rewritten, swapped, trial
from wholebatch.fast.verify import Packing, Verifier
from wholebatch.objectives import Callback, Probe

_NOISE = 1e4  # The states of padding in the trial, which a callback that reads them cannot hide.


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
        return nest.rebuild(output, lambda path, x: unpacked(x) if isinstance(x, Tensor) and path not in pooled else x)


@dataclass(frozen=True)
class Encoder:
    """How the passes of one stream run. Call the callback on `prepared.micro`, inside `running(prepared)`."""

    trimmed: bool = False
    backbone: Backbone | None = None

    @property
    def layout(self) -> Layout:
        return Layout("trimmed" if self.trimmed else "kept", self.prepare)

    def prepare(self, micro: Any) -> Prepared:
        micro = trimming.trim(micro) if self.trimmed else micro
        inputs = trimming.per_token(micro) if self.backbone else {}
        if self.backbone and "input_ids" in inputs and packable(inputs["attention_mask"] != 0):
            return Prepared(micro, self.backbone.packing.pack(inputs, share=False))
        return Prepared(micro, None)

    @contextmanager
    def running(self, prepared: Prepared) -> Iterator[None]:
        if self.backbone and prepared.pack:
            with self.backbone.packed(prepared.micro, prepared.pack):
                yield
        else:
            yield


def choose(probe: Probe, callbacks: Mapping[str, Callback]) -> dict[str, Encoder]:
    """For each stream, the fastest way of running it that gives its callback's own result."""
    backbones: dict[nn.Module, Backbone] = {}
    found = {}
    for stream, encode in callbacks.items():
        found[stream] = Encoder(trimming.can_trim(probe, stream, encode))
        if found[stream].trimmed and probe.device.type == "cuda":
            padded = trimming.padded_sample(probe, stream)
            with suppress(Unsupported), trial():
                module = _called(probe, encode, padded)
                backbone = backbones[module] = backbones.get(module) or _verified(probe, module)
                _compare(probe, encode, padded, backbone)
                found[stream] = Encoder(trimmed=True, backbone=backbone)
    if refusals := [refusal for backbone in backbones.values() for refusal in backbone.layers.refusals]:
        notice(f"This model {'; and it '.join(refusals)}. That costs time or memory, not accuracy.")
    return found


def _called(probe: Probe, encode: Callback, micro: Any) -> nn.Module:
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


def _verified(probe: Probe, module: nn.Module) -> Backbone:
    verifier = Verifier(probe, lambda _, inputs: module(**inputs, **_without_cache(module))[0], module)
    if not (packing := verifier.packing(kernel=True)).kernels:
        raise Unsupported("sorted passes have too little padding to gain from packing without the kernel")
    return Backbone(module, packing, Layers(verifier, REWRITES))


def _compare(probe: Probe, encode: Callback, padded: Any, backbone: Backbone) -> None:
    def run(model: nn.Module, prepared: Prepared) -> Any:
        with Encoder(backbone=replace(backbone, noise=_NOISE)).running(prepared):
            return encode(model, prepared.micro)

    prepared = Encoder(backbone=backbone).prepare(padded)
    if not (prepared.pack and trimming.alike(probe.run(run, prepared), probe.run(encode, padded))):
        raise Unsupported("its callback reads the states of padding")


def _identity(tensor: Tensor) -> Hashable:
    """Equal for an alias, such as ZeRO 3 makes of each input, until either is written to."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor._version


def _without_cache(module: nn.Module) -> dict[str, bool]:
    return {"use_cache": False} if "use_cache" in inspect.signature(type(module).forward).parameters else {}
