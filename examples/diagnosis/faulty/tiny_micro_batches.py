"""A batch of 64 small rows, run one row at a time.

python tiny_micro_batches.py
"""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(100):
    for micro in torch.randn(64, 64).split(1):
        (model(micro).square().sum() / 64).backward()
    optimizer.step()
    optimizer.zero_grad()
