"""Direct preference optimisation (Rafailov et al., 2023), with its accuracy and margin reported.

A pair's loss depends on no other pair, so it is a `Mean`. Both answers of a pair are in one row.

python dpo.py, or torchrun --nproc-per-node 2 dpo.py
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb

BETA = 0.1
PROMPT = 3


def log_probability(model, ids):
    """Of each row's answer, given its prompt."""
    targets = ids[:, PROMPT:].masked_fill(ids[:, PROMPT:] == 0, -100)
    return -F.cross_entropy(model(ids)[:, PROMPT - 1 : -1].transpose(1, 2), targets, reduction="none").sum(1)


def total(model, micro):
    def reward(ids):
        with torch.no_grad():
            before = log_probability(reference, ids)
        return BETA * (log_probability(model, ids) - before)

    margins = reward(micro["chosen"]) - reward(micro["rejected"])
    return {"dpo": -F.logsigmoid(margins).sum(), "accuracy": (margins > 0).sum(), "margin": margins.sum()}


def collate(rows):
    return {side: nn.utils.rnn.pad_sequence([row[side] for row in rows], batch_first=True) for side in rows[0]}


def pair(length):
    """Even tokens are preferred to odd ones."""
    prompt, answer = torch.randint(1, 20, (PROMPT,)), 2 * torch.randint(1, 10, (length,))
    return {"chosen": torch.cat([prompt, answer]), "rejected": torch.cat([prompt, answer[1:] + 1])}


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(20, 16), nn.Tanh(), nn.Linear(16, 20)).to(wb.init())
reference = copy.deepcopy(model)
pairs = [pair(2 + index % 7) for index in range(100)]

objective = wb.Mean(total, lambda micro: len(micro["chosen"]), weights={"accuracy": 0, "margin": 0})
step = wb.Step(model, objective, micro_rows=4)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
losses = []
for batch in wb.Batches(pairs, 16, collate):
    if not losses:
        print(report := step.check(batch))
    result = step.backward(batch)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(result.loss)
    print(", ".join(f"{name} {value:.3f}" for name, value in result.terms.items()))
