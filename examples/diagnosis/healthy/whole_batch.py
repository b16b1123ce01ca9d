"""`wholebatch.Step` with in-batch negatives. It reduces the gradient itself, and replays its forward passes.

torchrun --nproc-per-node 2 whole_batch.py
"""

import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb

model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16)).to(wb.init())
optimizer = torch.optim.AdamW(model.parameters())


def encode(model, rows):
    return F.normalize(model(rows), dim=-1)


def loss(model, batch):
    scores = 20 * batch["query"] @ batch["doc"].T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


# With no memory to spare it keeps no graph, as with a model that fills its device.
step = wb.Step(model, wb.Coupled({"query": encode, "doc": encode}, loss), micro_rows=16, memory=1)
for _ in range(100):
    step.backward({"query": torch.randn(32, 32), "doc": torch.randn(32, 32)})
    optimizer.step()
    optimizer.zero_grad()
