"""A contrastive term and a per-token term from one forward pass, each with its own denominator.

The encoder returns each row's summed token loss and its count beside the embedding. They are rows like any other, so
the loss can divide their totals over the whole batch.

python two_terms.py, or torchrun --nproc-per-node 2 two_terms.py
"""

import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(20, 16), nn.GRU(16, 16, batch_first=True), nn.Linear(16, 20)

    def forward(self, ids):
        return self.body(self.embed(ids))[0]


def encode(model, ids):
    states, mask = model(ids), (ids != 0).unsqueeze(-1)
    targets = ids[:, 1:].masked_fill(ids[:, 1:] == 0, -100)
    per_token = F.cross_entropy(model.head(states[:, :-1]).transpose(1, 2), targets, reduction="none")
    embedding = F.normalize((states * mask).sum(1), dim=-1)
    return {"embedding": embedding, "total": per_token.sum(1), "count": (targets != -100).sum(1)}


def loss(model, batch):
    query, doc = batch["query"], batch["doc"]
    scores = 10 * query["embedding"] @ doc["embedding"].T
    return {
        "contrastive": F.cross_entropy(scores, torch.arange(len(scores), device=scores.device)),
        "next_token": (query["total"].sum() + doc["total"].sum()) / (query["count"].sum() + doc["count"].sum()),
    }


def collate(rows):
    return {side: nn.utils.rnn.pad_sequence([row[side] for row in rows], batch_first=True) for side in rows[0]}


def example(index):
    """The document goes on counting where the query began."""
    start = 1 + index % 11
    return {"query": torch.arange(start, start + 2 + index % 2), "doc": torch.arange(start, start + 4 + index % 5)}


torch.manual_seed(0)
model = Model().to(wb.init())
objective = wb.Coupled({"query": encode, "doc": encode}, loss, weights={"next_token": 0.5})
step = wb.Step(model, objective, micro_rows=4)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
losses = []
for batch in wb.Batches([example(index) for index in range(80)], 8, collate):
    if not losses:
        print(report := step.check(batch))
    result = step.backward(batch)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(result.loss)
    print(", ".join(f"{name} {value:.3f}" for name, value in result.terms.items()))
