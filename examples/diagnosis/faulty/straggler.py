"""Rank 1 is 200 ms slower in backward. Timed from outside, both ranks' backward passes take equally long.

torchrun --nproc-per-node 2 straggler.py
"""

import time

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(100):
    output = model(torch.randn(16, 64))
    if dist.get_rank() == 1:
        output.register_hook(lambda gradient: time.sleep(0.2))
    output.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
