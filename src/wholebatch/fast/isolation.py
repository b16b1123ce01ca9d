"""Whether a model lets the rows of a pass change each other's results, as an average over all its tokens does."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch.batching import pytree
from wholebatch.batching.columns import Columns, concat
from wholebatch.fast.patch import Unsupported, as_unsupported
from wholebatch.objectives import Callback, ModelContext
from wholebatch.state import unmixed
from wholebatch.swaps import swapped


def mixes_rows(context: ModelContext, forward: Callback, sample: Any) -> bool:
    """Runs the sample beside a copy. Both NaN in the copy and other tokens in it must change the sample's result.

    Neither shows it alone: NaN also crosses a weight of 0, and other tokens also change the rounding in experts.
    BatchNorm is left out, since the step gives it the whole batch.
    """
    ids = sample.get("input_ids") if isinstance(sample, Mapping) else None
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        return False
    count = len(ids)

    def own_results(rows: Any) -> list[Tensor]:
        outputs = pytree.tensors(context.run(forward, rows, training=True)).values()
        return [x[:count] for x in outputs if x.is_floating_point() and x.shape[:1] == (2 * count,)]

    def poison(module: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
        if embeddings.shape[:2] != (2 * count, ids.shape[1]):
            return embeddings
        return torch.cat([embeddings[:count], embeddings[count:] * math.nan])

    with suppress(Unsupported), as_unsupported(), context.perturbed(), swapped([(F, "batch_norm", unmixed)]):
        doubled = concat([Columns.of(sample)] * 2).tree
        with ExitStack() as hooks:
            for table in (module for module in context.model.modules() if isinstance(module, nn.Embedding)):
                hooks.enter_context(table.register_forward_hook(torch.compiler.disable(poison)))
            if not any(x.isnan().any() for x in own_results(doubled)):
                return False
        other = pytree.fill(doubled, {("input_ids",): torch.cat([ids, ids[:1, :1].expand_as(ids)])})
        pairs = zip(own_results(doubled), own_results(other), strict=True)
        return any(((x - y).abs() > 0).any() for x, y in pairs)
    return False
