"""A loop that takes one position of a large tensor at a time. Each slice's gradient is as large as the whole tensor.

python slow_backward.py
"""

import torch
from torch import nn


class Scan(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(4, 256)

    def forward(self, rows):
        inputs, state = self.projection(rows), 0
        for position in range(inputs.shape[1]):
            state = 0.9 * state + inputs[:, position]
        return state


torch.set_num_threads(1)
model = Scan()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

for _ in range(100):
    model(torch.randn(16, 512, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
