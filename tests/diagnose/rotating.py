"""Runs that keep only their newest checkpoint: python rotating.py STEPS plain trainer lightning"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

STEPS = int(sys.argv[1])
EVERY = 1 if STEPS < 20 else 20
torch.manual_seed(0)
ROWS = torch.randint(1, 20, (STEPS, 4))


def plain():
    out = Path("plain")
    out.mkdir(exist_ok=True)
    (out / "config.json").write_text(f'{{"steps": {STEPS}}}')
    model = torch.nn.Embedding(20, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, row in enumerate(ROWS, 1):
        model(row[None]).sum().backward()
        optimizer.step()
        for old in out.glob("step-*.pt"):
            old.unlink()
        torch.save(model.state_dict(), out / f"step-{step}.pt")
        torch.save(model.state_dict(), out / "last.pt")
        save_file(model.state_dict(), out / "model.safetensors")


def trainer():
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    shape = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    settings = TrainingArguments(
        "trainer", per_device_train_batch_size=1, max_steps=STEPS, save_steps=EVERY, save_total_limit=1, use_cpu=True
    )
    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    Trainer(LlamaForCausalLM(LlamaConfig(vocab_size=20, **shape)), settings, train_dataset=rows).train()


def lightning():
    from lightning.pytorch import LightningModule, Trainer, callbacks, loggers

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(20, 2)

        def training_step(self, batch):
            self.log("loss", loss := self.table(batch).sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    saving = callbacks.ModelCheckpoint(
        "lightning", every_n_train_steps=EVERY, save_last=True, enable_version_counter=False
    )
    logger = loggers.CSVLogger("lightning", version=0, flush_logs_every_n_steps=1)
    Trainer(accelerator="cpu", max_epochs=1, callbacks=[saving], logger=logger, log_every_n_steps=1).fit(
        Model(), torch.utils.data.DataLoader(ROWS)
    )


for name in sys.argv[2:]:
    globals()[name]()
