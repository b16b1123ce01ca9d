"""A plain loop, with loader workers, short epochs and activation checkpointing.

python plain.py
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64)), nn.Linear(64, 4)

    def forward(self, rows):
        return self.head(checkpoint(self.body, rows, use_reentrant=False))


if __name__ == "__main__":
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(TensorDataset(torch.randn(150, 32), torch.randint(4, (150,))), 32, shuffle=True, num_workers=2)
    for _ in range(20):
        for rows, labels in loader:
            nn.functional.cross_entropy(model(rows), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
