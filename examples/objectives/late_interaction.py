"""Late interaction (Khattab and Zaharia, 2020), where each query brings any number of hard negatives.

Representations are per token, so their width differs from pass to pass. The step pads them with zeros, and the mask
travels with them. Queries find their positives through `counts`, the number of documents that each brought.

python late_interaction.py, or torchrun --nproc-per-node 2 late_interaction.py
"""

import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb


def encode(model, ids):
    return {"vectors": F.normalize(model(ids), dim=-1), "mask": ids != 0}


def loss(model, batch):
    query, doc = batch["query"], batch["doc"]
    similarities = torch.einsum("qid,pjd->qpij", query["vectors"], doc["vectors"])
    best = similarities.masked_fill(~doc["mask"][None, :, None], -torch.inf).amax(-1)
    scores = (best * query["mask"][:, None]).sum(-1)
    return F.cross_entropy(scores, batch["counts"].cumsum(0) - batch["counts"])


def pad(texts):
    return nn.utils.rnn.pad_sequence(texts, batch_first=True)


def collate(rows):
    return {
        "query": pad([row["query"] for row in rows]),
        "doc": pad([text for row in rows for text in (row["positive"], *row["negatives"])]),
        "counts": torch.tensor([1 + len(row["negatives"]) for row in rows]),
    }


def example(index):
    """Documents have their own words for the query's."""
    query = torch.randint(1, 20, (2 + index % 3,))
    negatives = [torch.randint(21, 40, (3 + index % 5,)) for _ in range(index % 4)]
    return {"query": query, "positive": query + 20, "negatives": negatives}


torch.manual_seed(0)
model = nn.Embedding(40, 16).to(wb.init())
step = wb.Step(model, wb.Coupled({"query": encode, "doc": encode}, loss), micro_rows=8)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.2)
losses = []
for batch in wb.Batches([example(index) for index in range(160)], 16, collate):
    if not losses:
        print(report := step.check(batch))
    losses.append(step.backward(batch).loss)
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {losses[-1]:.3f}")
