"""FSDP2 with accumulation. It reduces in every pass, which is how it saves memory.

torchrun --nproc-per-node 2 fsdp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(3)), nn.Linear(64, 2))
for module in (*model[:3], model):
    fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + dist.get_rank())

for _ in range(100):
    for micro in torch.randn(2, 16, 64):
        (model(micro).square().mean() / 2).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
