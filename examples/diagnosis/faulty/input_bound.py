"""Rows that take 10 ms each to fetch, read in the training process.

python input_bound.py
"""

import time

import torch
from torch import nn


class RemoteRows(torch.utils.data.Dataset):
    def __len__(self):
        return 800

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.randn(64)


model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for batch in torch.utils.data.DataLoader(RemoteRows(), batch_size=8):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
