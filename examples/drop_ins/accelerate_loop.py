"""An Accelerate loop that tags the tokens of rows of uneven length.

python accelerate_loop.py, or torchrun --nproc-per-node 2 accelerate_loop.py
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

import wholebatch as wb
from wholebatch.integrations.accelerate import Step

EPOCHS = 3


def collate(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "labels": (ids % 3).masked_fill(ids == 0, -100)}


def total(model, micro):
    return F.cross_entropy(model(micro["input_ids"]).flatten(0, 1), micro["labels"].flatten(), reduction="sum")


def count(micro):
    return (micro["labels"] != -100).sum()


torch.manual_seed(0)
rows = [torch.randint(1, 20, (2 + index % 11,)) for index in range(50)]
model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)

accelerator = Accelerator(gradient_accumulation_steps=3, cpu=not torch.cuda.is_available())
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(rows, 4, shuffle=True, collate_fn=collate))
step = Step(accelerator, model, wb.Mean(total, count))
windows = step.windows(loader)
scheduler = accelerator.prepare(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(windows)))

losses = []
for _ in range(EPOCHS):
    for window in windows:
        losses.append(step.backward(window).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    accelerator.print(f"loss {losses[-1]:.3f}")
