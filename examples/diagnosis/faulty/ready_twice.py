"""One layer used in two re-entrant checkpoints, under DDP. It crashes in its first backward pass.

torchrun --nproc-per-node 2 ready_twice.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, rows):
        hidden = self.first(rows)
        for _ in range(2):
            hidden = checkpoint(self.shared, hidden, use_reentrant=True)
        return hidden


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Looped())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(100):
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
