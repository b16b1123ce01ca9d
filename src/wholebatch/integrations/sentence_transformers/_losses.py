"""The loss modules. Each leaves the arithmetic of its loss to sentence-transformers."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sentence_transformers.sentence_transformer import losses
from torch import Tensor, nn

from wholebatch.batching.columns import Columns
from wholebatch.integrations.sentence_transformers._caching import Caching, Features, Loss, bare
from wholebatch.swaps import swapped

_GIVEN = "given_embedding"
_NEEDS_MORE = "needs more than sentence embeddings, so it cannot be cached."


class _Replacement(Caching):
    """Takes a stock cached loss's arguments, `memory` and `batch_norm`. Without a size, the planner chooses."""

    def __init__(self, *args: Any, memory: float | None = None, batch_norm: str = "exact", **kwargs: Any) -> None:
        stock: Callable[..., None] = super().__init__
        stock(*args, **kwargs)
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        self._limit(given.get("mini_batch_size"), given.get("mini_batch_num_tokens"), memory, batch_norm)


class CachedMultipleNegativesRankingLoss(_Replacement, losses.CachedMultipleNegativesRankingLoss):
    """Equals the stock loss of this name."""

    def _score(self, columns: list[dict[str, Any]], labels: Tensor | None) -> Tensor:
        if len(columns) < 2:
            raise ValueError(f"This loss needs at least 2 text columns, but got {len(columns)}.")
        return _tiled(self.calculate_loss, columns, labels)


class CachedGISTEmbedLoss(_Replacement, losses.CachedGISTEmbedLoss):
    """Equals the stock loss of this name."""

    def _encode(self, model: nn.Module, features: Features) -> dict[str, Any]:
        embedding = model(dict(features))["sentence_embedding"]
        # The stock method, which knows how to tokenise for the guide, is spared its own call of the model.
        with swapped([(self.model, "forward", lambda _: {"sentence_embedding": embedding})]):
            guide = self.embed_minibatch(features, 0, len(embedding), with_grad=False, copy_random_state=False)[1]
        return {"embedding": embedding, "guide": guide}

    def _score(self, columns: list[dict[str, Any]], labels: Tensor | None) -> Tensor:
        return _tiled(self.calculate_loss, columns, [[column["guide"].detach()] for column in columns])


def _tiled(calculate_loss: Callable[..., Tensor], columns: Sequence[dict[str, Any]], extra: Any) -> Tensor:
    """Equals `calculate_loss(embeddings, extra)`. That differentiates one tile of scores at a time, to save memory."""
    embeddings = [column["embedding"] for column in columns]
    if not torch.is_grad_enabled():
        return calculate_loss([[embedding] for embedding in embeddings], extra)
    leaves = [embedding.detach().requires_grad_() for embedding in embeddings]
    value = calculate_loss([[leaf] for leaf in leaves], extra, with_backward=True).detach()
    for embedding, leaf in zip(embeddings, leaves, strict=True):
        if leaf.grad is not None:
            value = value + ((embedding - leaf.detach()) * leaf.grad).sum()
    return value


class Cached(Caching, nn.Module):
    """Equals `loss`, but embeds the texts in passes that fit. `loss` must use only the model's sentence embeddings.

    Args:
        loss: Such as `CoSENTLoss`, `BatchHardTripletLoss`, or a `MatryoshkaLoss` around one.
        mini_batch_size, mini_batch_num_tokens: Upper limits for a pass. With neither, the planner chooses.
        gather_across_devices: Whether `loss` sees the rows of all processes. Default: as `loss` says, else False.
        memory, batch_norm: As for `wholebatch.Step`.
    """

    uses_gradient_cache = True
    requires_media_counts = True  # Or sentence-transformers 6.0 leaves out what it needs to cut a batch of images.

    def __init__(
        self,
        loss: nn.Module,
        *,
        mini_batch_size: int | None = None,
        mini_batch_num_tokens: int | None = None,
        gather_across_devices: bool | None = None,
        memory: float | None = None,
        batch_norm: str = "exact",
    ) -> None:
        super().__init__()
        if getattr(loss, "uses_gradient_cache", False):
            raise TypeError(f"{type(loss).__name__} is cached already. Pass its uncached form.")
        for part in loss.modules():
            if isinstance(part, losses.AdaptiveLayerLoss | losses.DenoisingAutoEncoderLoss):
                raise TypeError(f"{type(part).__name__} {_NEEDS_MORE}")
        if gather_across_devices is None:
            gather_across_devices = any(getattr(part, "gather_across_devices", False) for part in loss.modules())
        self.model, self.loss, self.gather_across_devices = bare(loss), loss, gather_across_devices
        self.mini_batch_size, self.mini_batch_num_tokens = mini_batch_size, mini_batch_num_tokens
        self._limit(mini_batch_size, mini_batch_num_tokens, memory, batch_norm)

    @property
    def calculate_loss(self) -> None:
        """A `MatryoshkaLoss` around this loss asks for it."""
        raise TypeError("Put MatryoshkaLoss inside: Cached(MatryoshkaLoss(model, loss, dims)).")

    def get_config_dict(self) -> dict[str, Any]:
        """For the model card."""
        return {"loss": type(self.loss).__name__, "gather_across_devices": self.gather_across_devices}

    def _encode(self, model: nn.Module, features: Features) -> dict[str, Any]:
        encoded = super()._encode(model, dict(features))
        columns = Columns.of(features)
        # Some losses read the tokens too, or give them to a guide.
        return encoded | {"features": features if columns.aligned and columns.size == len(encoded["embedding"]) else {}}

    def _score(self, columns: list[dict[str, Any]], labels: Tensor | None) -> Loss:
        def look_up(features: Features, **_: Any) -> Features:
            return {**features, "sentence_embedding": features[_GIVEN]}

        # On the wrapper too, which must not take this for a forward pass that it has to reduce.
        with swapped([(model, "forward", look_up) for model in {self.model, bare(self.model)}]):
            try:
                return self.loss([{**column["features"], _GIVEN: column["embedding"]} for column in columns], labels)
            except KeyError as error:
                raise TypeError(f"{type(self.loss).__name__} {_NEEDS_MORE} It reads {error}.") from error
