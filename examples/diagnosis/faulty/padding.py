"""Texts of 8 or 16 tokens, padded to 120.

python padding.py
"""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(500, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(32, 2)

    def forward(self, input_ids, attention_mask):
        return self.head(self.layer(self.embedding(input_ids), src_key_padding_mask=~attention_mask)[:, 0])


model = Classifier()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
mask = torch.arange(120) < torch.tensor([8, 16] * 4)[:, None]

for _ in range(100):
    logits = model(torch.randint(1, 500, mask.shape) * mask, mask)
    nn.functional.cross_entropy(logits, torch.randint(2, (8,))).backward()
    optimizer.step()
    optimizer.zero_grad()
