"""Lightning, which starts its second process itself and runs each pass inside the optimizer's step.

python lightning_module.py
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
loader = DataLoader(TensorDataset(torch.randn(3200, 32), torch.randint(4, (3200,))), batch_size=8)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, accumulate_grad_batches=2, max_epochs=1, logger=False, enable_checkpointing=False
)
trainer.fit(Classifier(), loader)
