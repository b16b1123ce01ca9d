"""Gradient accumulation under DDP without `no_sync`.

torchrun --nproc-per-node 2 sync_every_micro_batch.py
"""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(100):
    for micro in torch.randn(4, 16, 64):
        (model(micro).square().mean() / 4).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
