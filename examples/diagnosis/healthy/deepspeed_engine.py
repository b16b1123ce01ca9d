"""DeepSpeed ZeRO-2 with accumulation.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 deepspeed_engine.py
"""

import deepspeed
import torch
from torch import nn

model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
config = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

for _ in range(200):
    engine.backward(engine(torch.randn(8, 32)).square().mean())
    engine.step()
