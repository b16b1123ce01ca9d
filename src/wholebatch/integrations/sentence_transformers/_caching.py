"""A loss over the embeddings of text columns as a `Coupled` step, behind the interface of a loss module."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from sentence_transformers import SentenceTransformer, SparseEncoder
from sentence_transformers.base.losses.gradcache import _create_minibatch, _minibatch_ranges
from sentence_transformers.base.model import BaseModel
from torch import Tensor, nn

from wholebatch.batching import pytree
from wholebatch.batching.columns import Columns
from wholebatch.batching.shares import Piece, Window
from wholebatch.distributed.communicator import ALONE, Communicator
from wholebatch.distributed.wrappers import ddp_group, is_ddp, uncompiled, without_ddp
from wholebatch.errors import notice
from wholebatch.fast import encoders
from wholebatch.integrations.deferred import Deferred, named_terms
from wholebatch.objectives import Coupled, ModelContext, Objective
from wholebatch.swaps import swapped
from wholebatch.terms import Result

Features = dict[str, Any]
Loss = Tensor | dict[str, Tensor]

MIXED_COLUMNS = (
    "Processes whose rows meet in one loss must all have the same columns, but the data sets differ in theirs, as "
    "pairs and triplets do. Give them the same columns, or use the stock trainer with gather_across_devices=False."
)

_LABELS = "labels"
_UNPLANNED_ROWS = 32


class Caching:
    """A mixin for loss modules. A subclass says what a pass yields, and what the loss of all passes is."""

    model: Any
    gather_across_devices: bool
    _sizes: dict[str, Any]
    _steps: dict[tuple[Any, ...], Deferred]

    def _encode(self, model: nn.Module, features: Features) -> dict[str, Any]:
        return {"embedding": model(features)["sentence_embedding"]}

    def _score(self, columns: list[dict[str, Any]], labels: Tensor | None) -> Loss:
        """The loss on one device, from what `_encode` gave for each column."""
        raise NotImplementedError

    def _limit(self, rows: int | None, tokens: int | None, memory: float | None, batch_norm: str) -> None:
        self._steps = {}
        self._sizes = {
            "mini_batch_size": rows,
            "mini_batch_num_tokens": tokens,
            "memory": memory,
            "batch_norm": batch_norm,
        }

    @property
    def _limits(self) -> dict[str, Any]:
        """As in the stock losses, a limit on tokens takes the place of one on rows."""
        rows, tokens, memory, batch_norm = self._sizes.values()
        return {
            "micro_rows": None if tokens else rows,
            "micro_tokens": tokens,
            "memory": memory,
            "batch_norm": batch_norm,
        }

    def __setattr__(self, name: str, value: Any) -> None:
        """A size that is assigned later holds from the next batch on."""
        super().__setattr__(name, value)
        if name in vars(self).get("_sizes", ()):
            self._limit(*(self._sizes | {name: value}).values())

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Loss:
        columns = list(sentence_features)
        batch: dict[str, Any] = {str(index): self._share(column) for index, column in enumerate(columns)}
        if labels is not None:
            batch[_LABELS] = labels
        wrapper = uncompiled(self.model)
        if not self.gather_across_devices and Communicator().size > 1:
            notice(
                "Each process has only its own rows as negatives, so the loss depends on the number of processes. "
                "Pass gather_across_devices=True to use the whole batch.",
                once=True,
            )
            if is_ddp(wrapper) and not self._own_parameters():
                # DDP reduces as it does for the stock loss, so other processes may be running other losses.
                loss, result = self._step(len(columns), ALONE).loss(batch)
                with swapped([(without_ddp(wrapper), "forward", lambda loss: loss)]):
                    return _as_returned(wrapper(loss), result)
        group = ddp_group(wrapper)
        if len(set(Communicator(group).all_gather_or_raise((type(self).__name__, len(columns), labels is None)))) > 1:
            raise ValueError(MIXED_COLUMNS)
        return _as_returned(*self._step(len(columns), group).loss(batch))

    def __getstate__(self) -> dict[str, Any]:
        """Modules get pickled and copied, which process groups cannot be."""
        return super().__getstate__() | {"_steps": {}}  # type: ignore[operator]

    def _step(self, columns: int, group: Any) -> Deferred:
        """The trainer replaces `model` when it wraps it or builds it anew."""
        key = (id(self.model), columns, id(group), self.gather_across_devices)
        if key not in self._steps:
            self._steps = {other: step for other, step in self._steps.items() if other[0] == key[0]}
            trained = nn.ModuleDict({"model": self.model, "own": nn.ParameterList(self._own_parameters())})
            self._steps[key] = Deferred(trained, _Embeddings(self, columns), group=group, **self._limits)
        return self._steps[key]

    def _own_parameters(self) -> list[nn.Parameter]:
        """Those that the loss trains besides the model's. A guide is not trained."""
        assert isinstance(self, nn.Module)
        guides = [module for name, module in self.named_modules() if name.rpartition(".")[2] == "guide"]
        others = {parameter for module in [self.model, *guides] for parameter in module.parameters()}
        return [parameter for parameter in self.parameters() if parameter.requires_grad and parameter not in others]

    def _share(self, features: Features) -> Any:
        """Flattened texts and images have no row in each tensor, and only sentence-transformers can cut them."""
        features = dict(features)
        if "cu_seq_lens_q" not in features and not any("pixel" in name for name in features):
            return features if Columns.of(features).aligned else Piece(features)
        rows, tokens = self._limits["micro_rows"] or _UNPLANNED_ROWS, self._limits["micro_tokens"]
        return Window(Piece(_create_minibatch(features, *run)) for run in _minibatch_ranges(features, rows, tokens))


def bare(holder: nn.Module) -> nn.Module:
    """The sentence-transformers model that a loss or a wrapper trains. A loss may hold a teacher or a guide too."""
    models = [(name, module) for name, module in holder.named_modules() if isinstance(module, BaseModel)]
    if not models:
        raise TypeError(f"{type(holder).__name__} holds no sentence-transformers model.")
    _, found = max(models, key=lambda item: _likeliness(*item))
    if not isinstance(found, SentenceTransformer | SparseEncoder):
        raise TypeError(f"A {type(found).__name__} has no sentence embeddings to cache. Use its own cached loss.")
    return found


def _likeliness(path: str, model: nn.Module) -> tuple[bool, bool]:
    """Whether it trains, and whether it is where the trainer looks for its model, which it may have wrapped."""
    return any(parameter.requires_grad for parameter in model.parameters()), "model" in path.split(".")[-2:]


def _as_returned(loss: Tensor, result: Result) -> Loss:
    return loss if list(result.terms) == ["loss"] else named_terms(loss, result)


class _Embeddings(Objective):
    def __init__(self, loss: Caching, columns: int) -> None:
        self._loss, self._names = loss, [str(index) for index in range(columns)]
        self._model = bare(loss.model)

    def bind(self, context: ModelContext) -> Coupled:
        chosen = encoders.choose(context, dict.fromkeys(self._names, self._embed))
        callbacks = {name: partial(self._encode, encoder) for name, encoder in chosen.items()}
        split = not self._loss.gather_across_devices
        loss = self._part if split else partial(self._whole, own=slice(None))
        return Coupled(callbacks, loss, specs={name: encoder.spec for name, encoder in chosen.items()}, split=split)

    def _embed(self, _: nn.Module, features: Features) -> Tensor:
        return self._model(features)["sentence_embedding"]

    def _encode(self, encoder: encoders.Encoder, _: nn.Module, prepared: encoders.Prepared) -> dict[str, Any]:
        with encoder.running(prepared):
            return self._loss._encode(self._model, prepared.micro)

    def _part(self, model: nn.Module, batch: Mapping[str, Any], own: Mapping[str, slice]) -> Loss:
        """The loss of this process's rows among themselves, weighted by their number."""
        rows = own[self._names[0]]
        fraction = (rows.stop - rows.start) / len(batch[self._names[0]]["embedding"])
        return pytree.rebuild(self._whole(model, batch, rows), lambda _, term: term * fraction) if fraction else {}

    def _whole(self, _: nn.Module, batch: Mapping[str, Any], own: slice) -> Loss:
        batch = pytree.rebuild(batch, lambda _, leaf: leaf[own] if isinstance(leaf, Tensor) and leaf.ndim else leaf)
        assert isinstance(self._loss, nn.Module)
        # The rows are gathered already.
        gathering = [module for module in self._loss.modules() if "gather_across_devices" in vars(module)]
        with swapped([(module, "gather_across_devices", False) for module in gathering]):
            return self._loss._score([batch[name] for name in self._names], batch.get(_LABELS))
