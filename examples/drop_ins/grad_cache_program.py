"""A program for the `grad_cache` package, with its imports changed. Each query has one hard negative.

python grad_cache_program.py, or torchrun --nproc-per-node 2 grad_cache_program.py
"""

import os

import torch
from torch import nn

import wholebatch as wb
from wholebatch.integrations.grad_cache import GradCache
from wholebatch.integrations.grad_cache.loss import DistributedContrastiveLoss

device = wb.init()
rank, world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))

torch.manual_seed(0)
towers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]).to(device)
queries = torch.randn(33, 8)[rank::world].to(device)
documents = torch.stack([queries.flip(1), -queries.flip(1)], dim=1).flatten(0, 1)

cache = GradCache(models=list(towers), chunk_sizes=8, loss_fn=DistributedContrastiveLoss(n_hard_negatives=1))
optimizer = torch.optim.AdamW(towers.parameters(), lr=0.05)
losses = []
for _ in range(10):
    losses.append(cache(queries, documents, no_sync_except_last=True).item())
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}")
