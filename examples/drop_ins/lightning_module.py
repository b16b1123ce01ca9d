"""A LightningModule with two towers, whose negatives come from all accumulated batches of all processes.

python lightning_module.py, or torchrun --nproc-per-node 2 lightning_module.py
"""

import os

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import wholebatch as wb
from wholebatch.integrations.lightning import Step


def contrastive(module, batch):
    scores = module.scale.exp() * F.normalize(batch["query"]) @ F.normalize(batch["doc"]).T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


class Retriever(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.query, self.doc, self.scale = nn.Linear(8, 8), nn.Linear(8, 8), nn.Parameter(torch.tensor(2.0))
        encoders = {"query": lambda module, x: module.query(x), "doc": lambda module, x: module.doc(x)}
        self.step = Step(self, wb.Coupled(encoders, contrastive))

    def training_step(self, batch, index):
        return self.step.loss(batch)

    def on_train_epoch_end(self):
        losses.append(self.step.result.loss)
        self.print(f"loss {losses[-1]:.3f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


torch.manual_seed(0)
rows, losses = [{"query": vector, "doc": vector.flip(0)} for vector in torch.randn(45, 8)], []
trainer = lightning.Trainer(
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
    max_epochs=3,
    accumulate_grad_batches=2,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Retriever(), DataLoader(rows, 4, shuffle=True))
