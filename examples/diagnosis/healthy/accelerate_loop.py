"""Accelerate over DDP, with accumulation and BatchNorm.

accelerate launch accelerate_loop.py
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(gradient_accumulation_steps=4)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 4))
loader = DataLoader(TensorDataset(torch.randn(6400, 32), torch.randint(4, (6400,))), batch_size=8)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

for rows, labels in loader:
    with accelerator.accumulate(model):
        accelerator.backward(nn.functional.cross_entropy(model(rows), labels))
        optimizer.step()
        optimizer.zero_grad()
accelerator.end_training()
