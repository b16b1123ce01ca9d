"""Retrieval metrics."""

import torch
import torch.nn.functional as F
from torch import Tensor

_TILE_ELEMENTS = 1 << 22
_TOP = 10


def ranking_metrics(queries: Tensor, documents: Tensor, relevant: Tensor) -> dict[str, float]:
    """MRR, nDCG@10 and recall of ranking all documents by cosine. `relevant` lists (query, document) pairs.

    A tie counts against the relevant document, so that a model that has collapsed does not look perfect.
    """
    queries, documents = F.normalize(queries.float(), dim=1), F.normalize(documents.float(), dim=1)
    top = min(_TOP, len(documents))
    discounts = 1 / torch.arange(2, top + 2, device=queries.device).log2()
    size, found = max(1, _TILE_ELEMENTS // len(documents)), []
    for start in range(0, len(queries), size):
        with torch.autocast(queries.device.type, enabled=False):
            scores = (queries[start : start + size] @ documents.T).nan_to_num(-2)
        pairs = relevant[(relevant[:, 0] >= start) & (relevant[:, 0] < start + size)].to(scores.device)
        wanted = torch.zeros_like(scores, dtype=torch.bool)
        wanted[pairs[:, 0] - start, pairs[:, 1]] = True
        scores = torch.where(wanted, scores.nextafter(scores - 1), scores)
        first = 1 + (scores > scores.masked_fill(~wanted, -torch.inf).amax(1, keepdim=True)).sum(1)
        hits, count = wanted.gather(1, scores.topk(top).indices).float(), wanted.sum(1)
        ndcg = (hits * discounts).sum(1) / discounts.cumsum(0)[count.clamp(max=top) - 1]
        found.append(torch.stack([1 / first, ndcg, hits[:, 0] / count, hits.sum(1) / count], 1))
    means = torch.cat(found).cpu().double().mean(0).tolist()
    return dict(zip(["mrr", "ndcg@10", "recall@1", "recall@10"], means, strict=True))
