"""Ordinary DDP with 4 MB of gradients. The fault is the link.

sh ../slow_link.sh 100mbit python communication_bound.py    # cured by --accumulate 16
"""

import argparse
import contextlib

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 256)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(100):
    for index in range(args.accumulate):
        with contextlib.nullcontext() if index == args.accumulate - 1 else model.no_sync():
            rows = torch.randn(768, 256)
            loss = (model(rows) - rows).square().mean()
            (loss / args.accumulate).backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
dist.destroy_process_group()
